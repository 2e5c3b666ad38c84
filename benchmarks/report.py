"""Write the docs' speed tables and charts, and results/README.md, from the files in results/.

A page has `<!-- name -->` and `<!-- /name -->` around each part that is written here.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import charts
import matplotlib.pyplot as plt
from tables import factor, full_table, gigabytes_per_second, number, speed_up, table, versions, with_range

HERE = Path(__file__).parent

# The rows that the docs show: a label, and the row's name in the results. {model} is a machine's large model.
ADAMW = {
    "Large model, float32": "{model}, fp32",
    "Large model, bfloat16": "{model}, bf16",
    "600 small tensors": "600 small tensors, fp32",
    "The same, half without gradients": "600 small tensors, half missing",
}
THROUGH_DEEPSPEED = {
    "1 of 1,024, float32": "1 of 1,024, fp32",
    "200 of 65,536, float32": "200 of 65,536, fp32",
    "1 of 268M, float32": "1 of 268,435,456, fp32",
    "1 of 268M, bfloat16": "1 of 268,435,456, bf16",
}
LIBRARY = {
    "`AdamW`, `max_grad_norm`": "AdamW with max_grad_norm, {model}, fp32",
    "`SGD`, `momentum`": "SGD with momentum, {model}, fp32",
    **{f"`{name}`": f"{name}, {{model}}, fp32" for name in ("Adagrad", "Lion", "Lamb")},
}
SPARSE = {
    f"{label}, {rows} rows": f"{name}, {rows} rows"
    for label, name in {"`SGD`": "SGD", "`SGD`, `momentum`": "SGD with momentum", "`Adagrad`": "Adagrad"}.items()
    for rows in ("16", "4,096")
}
QUANTIZERS = {
    "Quantize to int8": "quantize int8 symmetric, groups of 8000",
    "Dequantize int8": "dequantize int8 symmetric, groups of 8000",
    "Swizzle to int4": "swizzle_quant int4, 2 nodes of 8",
    "Reduce int4": "quantized_reduction int4, 8 devices",
    "Quantize to E4M3": "quantize E4M3, groups of 512",
    "Dequantize E4M3": "dequantize E4M3, groups of 512",
}
# For each op: its section, a small input and a large one.
LAYERS = {
    "Transformer layer": ("transformer", "BERT base, 8 x 128", "BERT large, 64 x 512"),
    "Evoformer attention": ("evoformer", "triangle (1, 128, 128, 4, 32)", "triangle (1, 768, 768, 4, 32)"),
    "Random-LTD": ("random_ltd", "8 x 512 x 1024", "32 x 2048 x 2048"),
    "Bias addition": ("spatial", "2 x 320 x 64 x 64, 2 operands", "16 x 1280 x 64 x 64, 2 operands"),
}
FLOAT32_LAYERS = ("BERT large, 64 x 128, fp32", "BERT large, 64 x 128, fp32 with TF32")
OFFLOADS = {
    "8-bit": '`offload="cpu"`, `state_bits=8`',
    "8-bit, stochastic_rounding": "with `stochastic_rounding`",
    "8-bit, offload_gradients": "with `offload_gradients`",
    "offload": '`offload="cpu"`, float32 state',
    "offload_gradients": "with `offload_gradients`",
    "DeepSpeed": "DeepSpeed ZeRO-2 offload",
    "DeepSpeed on opforge": "the same script on our op",
    "torchao": "torchao (bf16 state, no clipping)",
    "FSDP2": "FSDP2 offload",
    "none": "no offload (bf16 state)",
}
CAPPED = {
    "capped": "2.7B weights, float32 state, 10 GiB allowed",
    "Mistral-7B": "Mistral-7B, `state_bits=8`, 22 GiB allowed",
}
PARAMETER_OFFLOADS = {
    "offload_parameters": "`offload_parameters`, `state_bits=8`",
    "stochastic_rounding": "with `stochastic_rounding`",
    "float32 state": "`offload_parameters`, float32 state",
    "offload_gradients": "weights on the GPU: `offload_gradients`, `state_bits=8`",
    "DeepSpeed": "DeepSpeed ZeRO-3 offload",
    "FSDP2": "FSDP2 offload",
    "in GPU memory": "the passes alone, in GPU memory",
}
CAPPED_PARAMETERS = {"7B": "Mistral-7B, 11 GiB allowed", "13B": "Llama-2-13B's shape, 22 GiB allowed"}
PRECISIONS = {
    "float32": "float32 model, torch's AdamW",
    "float32, another seed": "the same, another seed",
    "float32, state_bits=8": "float32 model, `state_bits=8`",
    "master_weights": "bfloat16 model, `master_weights`",
    "master_weights, another seed": "the same, another seed",
    "state_bits=8": "`state_bits=8`",
    "state_bits=8, stochastic_rounding": "`state_bits=8`, `stochastic_rounding`",
    "stochastic_rounding": "`stochastic_rounding`",
    "flashoptim": "flashoptim",
    "bitsandbytes": "bitsandbytes, 8-bit",
    "plain bfloat16": "plain bfloat16 state",
}
LANES = {
    "model": "GPU kernels",
    "to the host": "copies to the host",
    "cores": "CPU kernel",
    "to the GPU": "copies to the GPU",
}


class NotMeasuredError(Exception):
    pass


def read(path):
    if not path.exists():
        raise NotMeasuredError(f"there is no {path.name}")
    return json.loads(path.read_text())


def read_races(path):
    """A file that `harness.Results` wrote."""
    if "sections" not in (result := read(path)):
        raise NotMeasuredError(f"{path.name} is from an older benchmark")
    return result


def row_of(result, section, name):
    if name not in result["sections"].get(section, {}):
        raise NotMeasuredError(f"the results for {result['machine']['name']} lack '{section}: {name}'")
    return result["sections"][section][name]


def machines_in(folder):
    """What run.py measured: the GPU, and then the CPUs with the most cores first."""
    cpus = sorted(folder.glob("*-cores.json"), key=lambda path: -int(path.stem.split("-")[0]))
    return [read_races(path) for path in (folder / "gpu.json", *cpus)]


def large_model(result):
    names = [name for name in result["sections"].get("adamw", {}) if name.startswith("GPT")]
    if not names:
        raise NotMeasuredError(f"the results for {result['machine']['name']} lack AdamW on a large model")
    return names[0].partition(",")[0]


def caption(machine):
    return f"{machine['hardware']}, with {versions(machine)}."


def slowest(rows):
    return factor(min(speed_up(row["ms"]) for row in rows.values()))


# Each page's function returns the text of its marked parts, and its charts.


def optimizers_page(folder):
    results = machines_in(folder)

    def times_by_machine(section, name):
        measured = (result for result in results if section in result["sections"])
        return {
            result["machine"]["name"]: row_of(result, section, name.format(model=large_model(result)))["ms"]
            for result in measured
        }

    def by_machine(heading, section, labels, with_slowest=False):
        def cell(times):
            ratio = factor(speed_up(times))
            return f"{number(times['opforge'][0])} ms" + (f", {ratio}" if ratio else "")

        rows = [[label, *map(cell, times_by_machine(section, name).values())] for label, name in labels.items()]
        measured = [result for result in results if section in result["sections"]]
        if with_slowest:
            rows.append(["The lowest of all sizes", *(slowest(result["sections"][section]) for result in measured)])
        return table([heading, *(result["machine"]["name"] for result in measured)], rows)

    def description(result):
        machine, rate = result["machine"], number(result["GB/s"]["copy"])
        return [machine["name"], machine["hardware"], versions(machine), rate, large_model(result)]

    start_up = {name: name for result in results for name in result["sections"].get("readiness", {})}
    parts = {
        "machines": table(["Machine", "Hardware", "Versions", "Copy, GB/s", "Large model"], map(description, results)),
        "adamw": by_machine("Parameters", "adamw", ADAMW),
        "through_deepspeed": by_machine("Tensors", "through_deepspeed", THROUGH_DEEPSPEED, with_slowest=True),
        "library": by_machine("Optimizer", "library", LIBRARY),
        "sparse": by_machine("Optimizer and gradient", "sparse", SPARSE, with_slowest=True),
        "nvme": nvme_table(read(folder / "nvme.json")),
        "readiness": by_machine("", "readiness", start_up),
    }
    bars = {
        label: {machine: speed_up(times) for machine, times in times_by_machine("adamw", name).items()}
        for label, name in ADAMW.items()
    }
    return parts, {
        "adamw.svg": charts.speed_ups("An AdamW step: speed-up over the faster of DeepSpeed and torch", bars)
    }


def nvme_table(measured):
    def row(direction, setting):
        ours, theirs = (measured[direction][f"{name}, {setting}"] for name in ("opforge", "DeepSpeed"))
        return [f"{direction.capitalize()}, {setting}", number(ours), number(theirs), factor(ours / theirs)]

    rows = [row(direction, setting) for setting in ("the config's defaults", "depth 32") for direction in measured]
    return table(["", "opforge, GB/s", "DeepSpeed, GB/s", "Speed-up"], rows)


def quantizers_page(folder):
    result = read_races(folder / "quantizers.json")
    sizes = sorted(result["sections"], key=lambda size: int(size.removesuffix("M")))
    rows, bars = [], {}
    for label, name in QUANTIZERS.items():
        ratios = {size: speed_up(row_of(result, size, name)["ms"]) for size in sizes}
        rate = gigabytes_per_second(row_of(result, sizes[-1], name)) / result["GB/s"]["copy"]
        rows.append([f"`{name.replace(' ', '` ', 1)}", *map(factor, ratios.values()), f"{rate:.0%}"])
        bars[label] = {f"{size} elements": ratios[size] for size in (sizes[0], sizes[-1])}
    rows.append(["The lowest of all calls", *(slowest(result["sections"][size]) for size in sizes), ""])
    text = table(["Call", *sizes, f"Of the copy rate, at {sizes[-1]}"], rows)
    chart = charts.speed_ups("Quantizers: speed-up over DeepSpeed's native ops", bars)
    return {"quantizers": f"{text}\n\n{caption(result['machine'])}"}, {"quantizers.svg": chart}


def layers_page(folder):
    result = read_races(folder / "layers.json")
    rows, bars = [], {}
    for op, (section, small, large) in LAYERS.items():
        for name in (small, large, *(FLOAT32_LAYERS if section == "transformer" else ())):
            row = row_of(result, section, name)
            peaks = (number(row["peak MiB"][contender]) for contender in ("opforge", "DeepSpeed"))
            rows.append([op, name, number(row["ms"]["opforge"][0]), factor(speed_up(row["ms"])), *peaks])
        inputs = {"small input": small, "large input": large}
        bars[op] = {label: speed_up(row_of(result, section, name)["ms"]) for label, name in inputs.items()}
    text = table(["Op", "Input", "ms", "Speed-up", "Peak MiB", "Native peak MiB"], rows)
    chart = charts.speed_ups("Layer ops: speed-up over DeepSpeed's native ops", bars)
    pool = max(row["graph MiB so far"] for rows in result["sections"].values() for row in rows.values())
    note = f"{caption(result['machine'])} The CUDA graphs of all the benchmark's cases together kept {pool} MiB."
    return {"layers": f"{text}\n\n{note}", "sparse attention": sparse_attention_table(folder)}, {"layers.svg": chart}


def race_table(result, rows, heading, columns, peer):
    """`columns` has a heading for each contender. The speed-up is over `peer`."""

    def line(name, times):
        cells = (with_range(times[each]) if each in times else "" for each in columns)
        return [name, *cells, factor(times[peer][0] / times["opforge"][0]) if peer in times else ""]

    header = [heading, *columns.values(), f"Speed-up over {columns[peer]}"]
    return f"{table(header, [line(name, row['ms']) for name, row in rows.items()])}\n\n{caption(result['machine'])}"


def sparse_attention_table(folder):
    result = read_races(folder / "sparse_attention.json")
    names = ("opforge", "SDPA, masked", "SDPA", "materialised")

    def cell(row, name):
        return f"{with_range(row['ms'][name])}; {number(row['peak MiB'][name])}" if name in row["ms"] else ""

    rows = {label: row for rows in result["sections"].values() for label, row in rows.items()}
    lines = ([label, f"{row['density']:.1%}", *(cell(row, name) for name in names)] for label, row in rows.items())
    text = table(["Layout: ms; peak MiB", "Blocks present", *names], lines)
    return f"{text}\n\nRows that name no length have 16,384 tokens. {caption(result['machine'])}"


def deepspeed_page(folder):
    result = read_races(folder / "reflow.json")
    columns = {"opforge": "opforge", "DeepSpeed": "the native op"}
    return {
        "reflow": race_table(result, result["sections"]["iterations"], "An iteration, ms", columns, "DeepSpeed")
    }, {}


def inference_page(folder):
    injection, fastgen = (read_races(folder / f"{name}.json") for name in ("injection", "fastgen"))
    rows = {f"{dtype}, {name}": row for dtype, rows in injection["sections"].items() for name, row in rows.items()}
    columns = {"opforge": "opforge", "DeepSpeed": "the native op", "transformers": "transformers"}
    parts = {"injection": race_table(injection, rows, "ms", columns, "DeepSpeed")}
    columns = {"opforge": "opforge", "opforge, no graphs": "without graphs", "native": "the native ops"}
    columns["transformers"] = "`generate`"
    parts["fastgen"] = race_table(fastgen, fastgen["sections"]["fastgen"], "64 requests, ms", columns, "transformers")
    return parts, {}


def require_runs(file, runs, names):
    if lacking := [name for name in names if "ms" not in runs.get(name, {})]:
        raise NotMeasuredError(f"{file} lacks {', '.join(lacking)}")


def host_caption(machine):
    return caption(machine | {"hardware": f"{machine['GPU']} and {machine['cores']} cores"})


def lanes_of(run):
    return {label: run["timeline"][lane] for lane, label in LANES.items()}


def capped_table(rows):
    cells = (
        [label, with_range(timing), *(f"{run[key] / 2**30:.1f}" for key in ("peak host bytes", "GPU bytes"))]
        for label, timing, run in rows
    )
    return table(["", "Iteration, ms", "Host, GiB", "GPU, GiB"], cells)


def offload_page(folder):
    result, second = (read(folder / f"{name}.json") for name in ("offload", "offload-second-host"))
    runs, machine = result["runs"], result["machine"]
    require_runs("offload.json", runs, OFFLOADS | CAPPED)

    def ratio(runs, name):
        return factor(runs["DeepSpeed"]["ms"][0] / runs[name]["ms"][0]) if name in runs else ""

    def row(name, label):
        run = runs[name]
        costs = (run["set-up seconds"], run["host bytes"] / run["parameters"], run["GPU bytes"] / 2**30)
        ratios = ratio(runs, name), ratio(second["runs"], name)
        return [label, with_range(run["ms"]), *ratios, *(f"{cost:.1f}" for cost in costs)]

    header = ["", "Iteration, ms", "Speed-up", "On a second host", "Set-up, s", "Host, bytes per weight", "GPU, GiB"]
    note = host_caption(machine)
    rates = (each["machine"]["link GB/s"]["both"] for each in (result, second))
    note += (
        "\nWith both directions busy, the link to the GPU moves {} GB/s each way, and {} on the second host.".format(
            *rates
        )
    )
    panels = {OFFLOADS[name].replace("`", ""): lanes_of(runs[name]) for name in ("8-bit", "offload")}
    parts = {
        "offload": f"{table(header, (row(*each) for each in OFFLOADS.items()))}\n\n{note}",
        "capped": capped_table((label, runs[name]["ms"], runs[name]) for name, label in CAPPED.items()),
    }
    return parts, {"offload.svg": charts.timelines("One iteration, from the start of the forward pass", panels)}


def offload_parameters_page(folder):
    result = read(folder / "offload_parameters.json")
    runs, machine = result["runs"], result["machine"]
    require_runs("offload_parameters.json", runs, [*PARAMETER_OFFLOADS, *CAPPED_PARAMETERS, "DeepSpeed, accumulating"])
    runs["DeepSpeed"]["ms"] |= runs["DeepSpeed, accumulating"]["ms"]

    def row(name, label):
        run, (one, four) = runs[name], (runs[name]["ms"][passes] for passes in "14")
        ratio, share = runs["DeepSpeed"]["ms"]["1"][0] / one[0], runs["in GPU memory"]["ms"]["4"][0] / four[0]
        costs = (f"{cost:.1f}" for cost in (run["host bytes"] / run["parameters"], run["GPU bytes"] / 2**30))
        return [label, with_range(one), factor(ratio), with_range(four), f"{share:.0%}", *costs]

    header = ["", "Iteration, ms", "Speed-up", "With 4 micro-batches, ms", "Of the speed in GPU memory"]
    rows = table([*header, "Host, bytes per weight", "GPU, GiB"], (row(*each) for each in PARAMETER_OFFLOADS.items()))
    note = (
        f"{host_caption(machine)}\nWith both directions busy, the link to the GPU moves {machine['link GB/s']['both']} "
        f"GB/s each way. The cores move {machine['host memory GB/s']} GB/s in an addition."
    )
    capped = capped_table((label, runs[name]["ms"]["1"], runs[name]) for name, label in CAPPED_PARAMETERS.items())
    panels = {"offload_parameters, state_bits=8": lanes_of(runs["offload_parameters"])}
    picture = charts.timelines("One iteration, from the start of the forward pass", panels)
    return {"iterations": f"{rows}\n\n{note}", "capped": capped}, {"offload-parameters.svg": picture}


def eight_bit_page(folder):
    measured = [result for result in machines_in(folder) if "eight_bit" in result["sections"]]
    times = [row_of(result, "eight_bit", "AdamW, GPT-2 XL")["ms"] for result in measured]
    labels = {"opforge": "`state_bits=8`", "master_weights": "`master_weights`", "flashoptim": "flashoptim 0.1.4"}

    def cell(own, name):
        ratio = f", {factor(own[name][0] / own['opforge'][0])}" if name in own and name != "opforge" else ""
        return f"{with_range(own[name])} ms{ratio}" if name in own else ""

    labels["bitsandbytes"] = "bitsandbytes 0.51.0"
    rows = ([label, *(cell(own, name) for own in times)] for name, label in labels.items())
    tasks = read(folder / "precision.json")["tasks"]
    losses = (
        [label, *(f"{[*runs[name].values()][-1]:.3f}" for runs in tasks.values())] for name, label in PRECISIONS.items()
    )
    parts = {
        "speed": table(["", *(result["machine"]["name"] for result in measured)], rows),
        "losses": table(["Held-out loss", *map(str.capitalize, tasks)], losses),
    }
    return parts, {}


PAGES = {
    "benchmarks.md": optimizers_page,
    "quantizers.md": quantizers_page,
    "layers.md": layers_page,
    "deepspeed.md": deepspeed_page,
    "inference.md": inference_page,
    "offload.md": offload_page,
    "offload-parameters.md": offload_parameters_page,
    "8-bit.md": eight_bit_page,
}


def write_page(page, parts, pictures):
    text = page.read_text()
    for name, part in parts.items():
        if not (marked := re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)):
            raise ValueError(f"{page} lacks the markers of {name!r}")
        text = f"{text[: marked.start(1)]}{part}\n{text[marked.end(1) :]}"
    page.write_text(text)
    for name, picture in pictures.items():
        page.with_name(name).write_text(picture)


def write_all_rows(folder):
    blocks = [
        "# All results",
        "`benchmarks/report.py` writes this page from the files beside it. [Benchmarks](../../docs/benchmarks.md) has "
        "the method.\nTimes are in milliseconds: the median, and the quartiles in brackets.",
    ]
    results = {f"Optimizers: {result['machine']['name']}": result for result in machines_in(folder)}
    results |= {name.capitalize(): read_races(folder / f"{name}.json") for name in ("quantizers", "layers", "reflow")}
    for title, result in results.items():
        rate = result["GB/s"]["copy"]
        blocks += [f"## {title}", f"{caption(result['machine'])} A copy moves {number(rate)} GB/s."]
        for section, rows in result["sections"].items():
            blocks += [f"### {section}", full_table(rows, rate)]
    nvme = read(folder / "nvme.json")
    rows = ([name, *(number(column[name]) for column in nvme.values())] for name in nvme["write"])
    legend = (
        'Rates are median GB/s. Our buffers use huge pages and fio\'s do not. "Python busy" has the main thread in a '
        'loop that keeps the GIL;\n"turns" are millions of rounds of that loop a second.'
    )
    blocks += ["## NVMe", legend, table(["", *nvme], rows)]
    (folder / "README.md").write_text("\n\n".join(blocks) + "\n")


def draw_precision(folder, docs):
    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "opforge",
        "axes.prop_cycle": plt.cycler(color=plt.cm.tab20.colors),
    }
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.6), layout="constrained")
    for panel, (task, runs) in zip(panels, read(folder / "precision.json")["tasks"].items(), strict=True):
        for name in PRECISIONS:
            style = "-" if "state_bits" in name else ":" if name.endswith("seed") else "--"
            panel.plot(list(map(int, runs[name])), list(runs[name].values()), style, label=name)
        lowest = min(min(losses.values()) for losses in runs.values())
        panel.set(title=task, xlabel="step", ylabel="held-out loss", ylim=(lowest - 0.02, lowest + 0.5))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), frameon=False, ncols=3, loc="outside lower center")
    figure.savefig(docs / "precision.svg", metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs")
    arguments = parser.parse_args()
    folder, docs = arguments.results, arguments.docs
    writers = {name: lambda name=name: write_page(docs / name, *PAGES[name](folder)) for name in PAGES}
    writers["precision.svg"] = lambda: draw_precision(folder, docs)
    writers["results/README.md"] = lambda: write_all_rows(folder)
    skipped = []
    for name, write in writers.items():
        try:
            write()
        except NotMeasuredError as error:
            skipped.append(f"{name} was left as it is, because {error}")
    sys.exit("\n".join(skipped) or None)


if __name__ == "__main__":
    main()
