"""Find out what works on this machine, by trying it."""

from __future__ import annotations

import dataclasses
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import opforge
from opforge import ops
from opforge.doctor import versions
from opforge.doctor.findings import Finding, distinct, finding
from opforge.doctor.logs.explain import causes_in
from opforge.doctor.report import child_python
from opforge.doctor.report.child_python import Reply
from opforge.doctor.report.disks import Disk, examine
from opforge.doctor.report.ds_config import Config, Need
from opforge.doctor.toolchain import cache, native
from opforge.doctor.toolchain.build_setup import Setup


@dataclass
class OpStatus:
    name: str
    provider: Literal["opforge", "native"]
    works: bool | None
    """None if it was not tried."""
    detail: str
    needed_for: str | None = None


@dataclass
class Toolchain:
    compilers: dict[str, str | None]
    toolkits: dict[str, str | None]
    cxx_works: bool
    cuda_works: bool | None
    """Like `cxx_works`, without any workaround. None if torch has no CUDA support."""
    exports: list[str]


@dataclass
class Report:
    versions: dict[str, str | None]
    plugin_active: bool = False
    plugin_detail: str = ""
    ops: list[OpStatus] = field(default_factory=list)
    config: list[OpStatus] | None = None
    disks: list[Disk] = field(default_factory=list)
    toolchain: Toolchain | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What does not work, apart from single ops and the catalogue's causes."""
    causes: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        asked_about = [*(op for op in self.ops if op.provider == "opforge"), *(self.config or ())]
        verdicts = [*(op.works for op in asked_about), *(disk.writable for disk in self.disks)]
        return not (self.problems or self.causes or False in verdicts)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self), "causes": [cause.as_json() for cause in self.causes]}


def make_report(config: Config | None, try_toolchain: bool) -> Report:
    needs = config.needs() if config else []
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(child_python.ask, "deepspeed", *(need.op for need in needs))
        torch = child_python.ask("torch", *["setup"] * (try_toolchain or bool(needs)))
        deepspeed = asked.result()
    found = {"torch": torch.answers.get("version"), "deepspeed": deepspeed.answers.get("version")}
    report = Report({"opforge": opforge.__version__, "python": platform.python_version(), **found})
    _add_packages(report, torch, deepspeed)
    _add_plugin(report, deepspeed)
    _add_ops(report, torch, deepspeed)
    if config or try_toolchain:
        setup = Setup(**torch.answers.get("setup", {}))
        with native.examining(setup) as examination:
            if try_toolchain:
                _add_toolchain(report, examination, setup, deepspeed.answers.get("builders", {}))
            if config:
                report.notes += config.notes
                report.disks = list(map(examine, config.nvme_paths()))
                report.config = [_status_for(need, report, examination, deepspeed) for need in needs]
    report.causes = distinct(report.causes)
    return report


def _add_packages(report: Report, torch: Reply, deepspeed: Reply) -> None:
    if torch.answers.get("installed") is False:
        report.problems.append("torch is not installed.")
    # DeepSpeed cannot be imported without torch, so its failure would only repeat torch's.
    for title, reply in [("torch", torch), *[("DeepSpeed", deepspeed)] * ("version" in torch.answers)]:
        if not reply.outcome.ok:
            what = "failed while it was being tried" if "version" in reply.answers else "fails to import"
            report.problems.append(f"{title} {what}: {reply.outcome.decisive_line()}")
            report.causes += [each.without_line() for each in causes_in(reply.outcome.output, Setup().facts)]
    if upgrades := _upgrades(report):
        report.problems.append(
            f"Upgrade {' and '.join(upgrades)}, to use opforge's ops. Until then DeepSpeed builds its own, and "
            "`opforge report --native` checks the toolchain for them."
        )


def _upgrades(report: Report) -> list[str]:
    return versions.too_old({name: version for name, version in report.versions.items() if version})


def _add_plugin(report: Report, deepspeed: Reply) -> None:
    answers = deepspeed.answers
    patched = any(builder["patched"] for builder in answers.get("builders", {}).values())
    if answers.get("installed") is False:
        report.plugin_detail = "DeepSpeed is not installed; opforge.optim works without it"
    elif "version" in answers and _upgrades(report):
        report.plugin_detail = "it leaves these releases unchanged"
    elif "builders" not in answers:
        report.plugin_detail = "DeepSpeed cannot be imported"
    elif patched and answers["hooked"]:
        report.plugin_active, report.plugin_detail = True, f"on DeepSpeed's {answers['accelerator']} accelerator"
    else:
        if patched:
            report.plugin_detail = "Python does not read opforge.pth here. Put `import opforge` ahead of DeepSpeed"
        elif os.environ.get("OPFORGE_DISABLE"):
            report.plugin_detail = "OPFORGE_DISABLE is set"
        else:
            report.plugin_detail = "it does not recognise this DeepSpeed's op builders. Upgrade opforge"
        report.problems.append("The plug-in is not active, so DeepSpeed will compile its own ops.")


def _add_ops(report: Report, torch: Reply, deepspeed: Reply) -> None:
    builders = deepspeed.answers.get("builders", {})
    others = {name: builder for name, builder in builders.items() if not (builder["served"] and report.plugin_active)}
    for name in () if _upgrades(report) else ops.SERVED:
        if report.plugin_active and name in ops.asked_native() - builders.keys():
            report.ops.append(OpStatus(name, "native", None, _lacking(deepspeed)))
        elif not (report.plugin_active and name in others):
            works, detail = torch.answers.get(name, (False, "could not be run"))
            report.ops.append(OpStatus(name, "opforge", works, detail))
    for name, builder in others.items():
        detail = "prebuilt" if builder["prebuilt"] else ops.UNAVAILABLE.get(name, "needs a native build")
        report.ops.append(OpStatus(name, "native", None, detail))


def _lacking(deepspeed: Reply) -> str:
    return f"this DeepSpeed does not have it on its {deepspeed.answers['accelerator']} accelerator"


def _add_toolchain(report: Report, examination: native.Examination, setup: Setup, builders: dict[str, Any]) -> None:
    if os.name == "nt":
        report.problems.append("--native cannot try Microsoft's compiler. Use `opforge explain` on a build's log.")
        return
    # A CUDA_HOME that leads nowhere is a fault even while torch has no use for it.
    whole = examination.cuda if setup.torch_cuda or os.environ.get("CUDA_HOME") else examination.cxx
    workaround = whole if whole.works else examination.cxx
    report.toolchain = Toolchain(
        {str(path): version for path, version in examination.compilers.items()},
        {str(path): version for path, version in examination.toolkits.items()},
        not examination.cxx.findings,
        not whole.findings if setup.torch_cuda else None,
        workaround.exports() if workaround.works else [],
    )
    report.causes += [
        *workaround.with_workaround(),
        *whole.findings,
        *(cache.examine(Path(setup.cache), setup.has_advisory_lock) if setup.cache else ()),
    ]
    for op in report.ops:
        if op.provider == "native" and op.name in builders and not builders[op.name]["prebuilt"]:
            diagnosis = examination.for_op(op.name, builders[op.name]["needs_cuda"])
            if not diagnosis.works or diagnosis.overrides():
                op.works, op.detail = False, _blocked(diagnosis)


def _blocked(diagnosis: native.Diagnosis) -> str:
    return f"cannot be built: {', '.join(each.id for each in diagnosis.findings) or 'torch has no CUDA support'}"


def _status_for(need: Need, report: Report, examination: native.Examination, deepspeed: Reply) -> OpStatus:
    def status(works: bool | None, detail: str) -> OpStatus:
        return OpStatus(need.op, "native", works, detail, need.reason)

    if need.op in ops.UNAVAILABLE:
        return status(False, ops.UNAVAILABLE[need.op])
    if "builders" not in deepspeed.answers:
        return status(False, "needs a DeepSpeed that can be imported")
    if not (builder := deepspeed.answers["builders"].get(need.op)):
        if need.op in ops.SERVED.keys() - ops.asked_native() and ops.SERVED[need.op].feature:
            return status(False, "this release of DeepSpeed does not have it")
        if deepspeed.answers["accelerator"] == "cpu":
            evidence = f"the CPU accelerator has no {need.op}"
            report.causes.append(finding("cpu-backend-selected", evidence, Setup().facts))
        return status(False, _lacking(deepspeed))
    if builder["served"] and report.plugin_active:
        return dataclasses.replace(next(op for op in report.ops if op.name == need.op), needed_for=need.reason)
    if builder["prebuilt"] or os.name == "nt":
        return status(None, "prebuilt; not tried" if builder["prebuilt"] else "needs a native build; not tried")
    diagnosis = examination.for_op(need.op, builder["needs_cuda"])
    # Only the guard changes the toolchain, and never what the user has chosen.
    if not diagnosis.works or (diagnosis.settings and (diagnosis.overrides() or not report.plugin_active)):
        report.causes += diagnosis.with_workaround()
        return status(False, _blocked(diagnosis))
    if builder["refusal"] and not diagnosis.settings:
        if need.op == "async_io":
            report.causes.append(finding("libaio-probe-fails", "a test program links with libaio", Setup().facts))
        return status(False, builder["refusal"])
    which = "another toolchain on this machine" if diagnosis.settings else "the toolchain"
    return status(True, f"needs a native build, and {which} passes the probes")
