"""Reports, explanations and causes as text. What came from a log or a path is never markup or a terminal code."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.text import Text

from opforge.doctor.findings import Finding
from opforge.doctor.logs.explain import Explanation
from opforge.host.supported import TITLES

if TYPE_CHECKING:
    from opforge.doctor.report.collect import OpStatus, Report, Toolchain

Lines = Iterator[Text]

_WIDTH = 100
_VERDICTS = {True: ("ok", "green"), False: ("FAILS", "bold red"), None: ("-", "dim")}
_GET_A_FULLER_LOG = (
    "The cause is in the lines after the first `FAILED:`, or in the first traceback, from the process that did the "
    "build. Other ranks show only what followed. Run again, keeping all the output, and explain that:\n"
    "YOUR COMMAND{verbose} > full.log 2>&1\nopforge explain full.log"
)
_LOOK_IT_UP = "That is the first real error. If the code is yours, start there; if not, search the issues of {} for it."
_TRY_THE_TOOLCHAIN = "Or try this machine's toolchain directly:\nopforge report --native"


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(
        *(printable(part) if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts)
    )


def _prose(text: str, first: str = "", style: str = "") -> Lines:
    for line in textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield _line((line, style))


def _fixes(fixes: Iterable[str]) -> Lines:
    for fix in fixes:
        prose, *commands = fix.split("\n")
        yield from _prose(prose, "  - ")
        for command in commands:
            yield _line("      ", (command, "cyan"))


def causes(findings: Iterable[Finding]) -> Lines:
    for each in findings:
        yield _line()
        yield _line(("Cause: ", "bold"), (each.id, "bold red"))
        yield _line("  ", (f"line {each.line}: " if each.line else "", "dim"), (each.evidence, "yellow"))
        yield from _prose(each.summary, "  ")
        yield _line(("Fix:", "bold"))
        yield from _fixes(each.fixes)


def explanation(result: Explanation) -> Lines:
    if result.verdict == "explained":
        yield _line(f"The log shows {len(result.causes)} cause{'s' * (len(result.causes) > 1)}.")
        yield from causes(result.causes)
    elif result.verdict == "no-build-failure":
        yield _line(("No build failure.", "bold"), " Nothing in this log shows an extension failing to build or load.")
    else:
        yield _line(("Not enough information.", "bold"), " This log holds no cause that opforge knows.")
        if result.symptom:
            yield _line("  ", (f"line {result.symptom.line}: ", "dim"), (result.symptom.evidence, "yellow"))
        yield _line(("Next:", "bold"))
        yield from _fixes(_next_steps(result))


def _next_steps(result: Explanation) -> Iterator[str]:
    if result.remark:
        yield result.remark
    if result.shows_error:
        yield _LOOK_IT_UP.format(result.facts.get("package", "its project"))
        return
    yield _GET_A_FULLER_LOG.format(verbose=" -v" * ("installing" in result.facts))
    if "windows" not in result.facts:
        yield _TRY_THE_TOOLCHAIN


def _heading(title: str) -> Lines:
    yield _line()
    yield _line((title, "bold"))


def _row(name: str, works: bool | None, detail: str) -> Text:
    word, style = _VERDICTS[works]
    return _line(f"  {name:22} ", (f"{word:6}", style), detail)


def _ops(title: str, statuses: list[OpStatus]) -> Lines:
    if statuses:
        yield from _heading(title)
    for op in statuses:
        # An op that nothing asked for is no failure.
        yield _row(op.name, op.works if op.provider == "opforge" or op.needed_for else None, op.detail)
        if op.needed_for:
            yield _line(" " * 31, (f"loaded because of {op.needed_for}", "dim"))


def _toolchain(toolchain: Toolchain) -> Lines:
    yield from _heading("Toolchain")
    yield _row("C++", toolchain.cxx_works, "compile, link and load with torch's flags")
    tried = toolchain.cuda_works is not None
    yield _row("CUDA", toolchain.cuda_works, "the same with nvcc" if tried else "not tried: no torch with CUDA support")
    for title, found in (("compilers", toolchain.compilers), ("CUDA toolkits", toolchain.toolkits)):
        for number, entry in enumerate([f"{path} ({found[path] or 'does not run'})" for path in found] or ["none"]):
            yield _line(f"  {'' if number else title:29}", entry)


def report(result: Report) -> Lines:
    found = (f"{TITLES.get(name, name)} {version or 'unavailable'}" for name, version in result.versions.items())
    yield _line((", ".join(found), "bold"))
    state = ("active", "green") if result.plugin_active else ("not active", "yellow")
    yield _line("Plug-in: ", state, " " if result.plugin_active else ": ", result.plugin_detail)
    yield from _ops("Served by opforge, run and checked", [op for op in result.ops if op.provider == "opforge"])
    yield from _ops("Left to DeepSpeed", [op for op in result.ops if op.provider == "native"])
    if result.config is not None:
        yield from (
            _ops("Loaded by this config", result.config) if result.config else _heading("This config loads no op.")
        )
    for disk in result.disks:
        yield from _heading(f"nvme_path {disk.path}")
        yield _row("writing", disk.writable, disk.detail)
    if result.toolchain:
        yield from _toolchain(result.toolchain)
    if result.notes or result.problems:
        yield _line()
    for note in result.notes:
        yield from _prose(note, "Note: ")
    for problem in result.problems:
        yield from _prose(problem, "Problem: ", "red")
    yield from causes(result.causes)
    yield _line()
    yield _line(
        ("All that was asked about works.", "bold green") if result.ok else ("Something does not work.", "bold red")
    )
