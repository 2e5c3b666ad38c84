"""Rewrite the docs' tables and charts from the files in results/."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
COLOURS = {"opforge": "#c2410c", "DeepSpeed": "#64748b", "torch": "#b6c0cf"}
OFFLOADS = {
    "offload": '`offload="cpu"`',
    "offload_gradients": "with `offload_gradients`",
    "DeepSpeed": "DeepSpeed ZeRO-2 offload",
    "torchao": "torchao (bf16 state, no clipping)",
    "FSDP2": "FSDP2 offload",
    "none": "no offload (bf16 state)",
    "capped": "2.7B weights under a cap of 10 GiB",
}
plt.rcParams |= {
    "svg.fonttype": "none",
    "svg.hashsalt": "opforge",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def number(value):
    return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def speed_up(times):
    peers = [time for name, time in times.items() if name != "opforge"]
    return f"{min(peers) / times['opforge']:.2f}x" if peers else ""


def share(row, machine, key="ms"):
    if not row.get(key):
        return ""
    return f"{row['bytes'] / row[key]['opforge'] / 1e6 / max(machine['bandwidth'].values()):.0%}"


def machines(results):
    yield "Machine", "Hardware", "torch", "DeepSpeed", "llvmlite", "Copy, GB/s", "In-place add, GB/s"
    for result in results:
        machine = result["machine"]
        yield (
            machine["name"],
            machine["hardware"],
            *machine["versions"].values(),
            *map(number, machine["bandwidth"].values()),
        )


def adamw(results):
    yield "Machine", "Work", *COLOURS, "Speed-up", "Bandwidth", "Queued", "New gradients"
    for result in results:
        for row in result["adamw"]:
            queued = row["queued_ms"] and f"{speed_up(row['queued_ms'])}, {share(row, result['machine'], 'queued_ms')}"
            yield (
                result["machine"]["name"],
                f"{row['model']}, {row['dtype']}",
                *(number(row["ms"][name]) for name in COLOURS),
                speed_up(row["ms"]),
                share(row, result["machine"]),
                queued or "",
                f"{number(row['new_gradients_ms']['opforge'])} ({speed_up(row['new_gradients_ms'])})",
            )


def through_deepspeed(results):
    yield "Tensors", "dtype", *(result["machine"]["name"] for result in results)
    for rows in zip(*(result["through_deepspeed"] for result in results), strict=True):
        cells = (f"{number(row['ms']['opforge'])} ({speed_up(row['ms'])})" for row in rows)
        yield f"{rows[0]['tensors']} of {rows[0]['size']:,}", rows[0]["dtype"], *cells


def library(results):
    yield "Work", "Optimizer", "opforge", "Fastest peer", "Speed-up", "Bandwidth", "Queued"
    for result in results:
        for row in result.get("library", []):
            peer = min((name for name in row["ms"] if name != "opforge"), key=row["ms"].get, default=None)
            yield (
                f"{result['machine']['name']}, {row['model']}, {row['dtype']}",
                row["optimizer"],
                number(row["ms"]["opforge"]),
                f"{number(row['ms'][peer])} ({peer})" if peer else "",
                speed_up(row["ms"]),
                share(row, result["machine"]),
                share(row, result["machine"], "queued_ms"),
            )


def readiness(results):
    yield "ms", *(result["machine"]["name"] for result in results)
    for rows in zip(*(result["readiness"] for result in results), strict=True):
        yield rows[0]["what"], *(number(row["ms"]) for row in rows)


def nvme(_):
    measured = json.loads((RESULTS / "nvme.json").read_text())
    yield "", *measured
    for name in measured["write"]:
        yield name, *(number(column[name]) for column in measured.values())


def offload(_):
    runs = json.loads((RESULTS / "offload.json").read_text())["runs"]
    yield "", "Iteration, ms", "Range", "Speed-up", "Set-up, s", "Host, bytes per weight", "GPU, GiB"
    for name, label in OFFLOADS.items():
        run = runs[name]
        median, least, most = run["ms"]
        yield (
            label,
            f"{median:.0f}",
            f"{least:.0f} to {most:.0f}",
            "" if name == "capped" else f"{runs['DeepSpeed']['ms'][0] / median:.2f}x",
            f"{run['set-up seconds']:.1f}",
            f"{run['host bytes'] / run['parameters']:.1f}",
            f"{run['GPU bytes'] / 2**30:.1f}",
        )


def write_tables(page, tables, results):
    text = page.read_text()
    for table in tables:
        header, *rows = table(results)
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        before, marker, after = text.partition(f"<!-- {table.__name__} -->\n")
        text = before + marker + lines + re.sub(r"\A(\|.*\n)*", "", after)
    page.write_text(text)


def save(figure, name):
    figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})


def draw_adamw(results):
    figure, panels = plt.subplots(1, len(results), figsize=(11, 3.3), layout="constrained", squeeze=False)
    for panel, result in zip(panels[0], results, strict=True):
        rows = result["adamw"]
        for offset, (name, colour) in enumerate(COLOURS.items()):
            lengths = [row["ms"][name] / max(row["ms"].values()) for row in rows]
            bars = panel.barh([n + 0.27 * offset for n in range(len(rows))], lengths, 0.25, color=colour, label=name)
            panel.bar_label(bars, [f"{number(row['ms'][name])} ms" for row in rows], padding=3, fontsize=8)
        labels = [f"{row['model'].replace(' of ', chr(10))}\n{row['dtype']}" for row in rows]
        panel.set_yticks([n + 0.27 for n in range(len(rows))], labels, fontsize=8)
        panel.set(xticks=[], xlim=(0, 1.3), ylim=(len(rows) - 0.2, -0.3))
        panel.set_title(f"{result['machine']['name']}: {result['machine']['hardware']}", fontsize=9)
        panel.spines["bottom"].set_visible(False)
    figure.suptitle("One AdamW step (shorter is better)")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, "adamw.svg")


def draw_precision():
    figure, panel = plt.subplots(figsize=(7, 3.6), layout="constrained")
    runs = json.loads((RESULTS / "precision.json").read_text())
    for (name, losses), style in zip(runs.items(), ("-", "--", ":", "-."), strict=True):
        panel.plot(list(map(int, losses)), list(losses.values()), style, label=name, linewidth=2)
    panel.set(xlabel="step", ylabel="held-out loss")
    panel.legend(frameon=False)
    save(figure, "precision.svg")


def draw_offload():
    runs = json.loads((RESULTS / "offload.json").read_text())["runs"]
    lanes = {
        "model": "GPU kernels",
        "to the host": "copies to the host",
        "cores": "CPU kernel",
        "to the GPU": "copies to the GPU",
    }
    colours = ("#334155", "#0e7490", COLOURS["opforge"], "#4d7c0f")
    figure, panels = plt.subplots(2, figsize=(9, 4), layout="constrained", sharex=True)
    for panel, name in zip(panels, ("offload", "offload_gradients"), strict=True):
        for row, (lane, colour) in enumerate(zip(lanes, colours, strict=True)):
            spans = [(start, end - start) for start, end in runs[name]["timeline"][lane]]
            panel.broken_barh(spans, (row - 0.35, 0.7), color=colour, linewidth=0)
        panel.set_yticks(range(len(lanes)), lanes.values(), fontsize=9)
        panel.set(ylim=(len(lanes) - 0.4, -0.6))
        panel.set_title(OFFLOADS[name].replace("`", ""), fontsize=10, loc="left")
    panels[-1].set(xlabel="ms from the start of the forward pass", xlim=(0, None))
    save(figure, "offload.svg")


if __name__ == "__main__":
    files = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"), reverse=True))
    measured = sorted((file for file in files if "adamw" in file), key=lambda r: -r["machine"]["bandwidth"]["add"])
    write_tables(DOCS / "benchmarks.md", (machines, adamw, through_deepspeed, library, readiness, nvme), measured)
    write_tables(DOCS / "offload.md", (offload,), measured)
    draw_adamw(measured)
    draw_precision()
    draw_offload()
