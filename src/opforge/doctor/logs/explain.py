"""Judge the signs found in a log: tell causes from symptoms, and say only what the log supports."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal

from opforge.doctor import catalogue, versions
from opforge.doctor.catalogue import Sign
from opforge.doctor.findings import Facts, Finding, distinct, finding
from opforge.doctor.logs import facts as log_facts
from opforge.doctor.logs import reading
from opforge.doctor.logs.scanning import Hit, scan
from opforge.host import supported

SERVED = (
    "opforge serves this op; no build is needed. Install opforge where you train, leave OPFORGE_NATIVE and "
    "OPFORGE_DISABLE unset, and check with:\nopforge report"
)
_IMPORTS = "With opforge installed where you train, `import deepspeed` needs no toolkit. Check with:\nopforge report"
_FROM_AN_OLD_NVCC = {"nvcc-too-old-for-gpu", "nvcc-too-old-for-std", "gcc-too-new-for-nvcc", "nvcc-gcc11-std-function"}
# Each of these marks brings the others with it.
_IMPLIED = {
    "compiler-error": ("compile-error", "real-error", "symptom"),
    "compile-error": ("symptom",),
    "real-error": ("symptom",),
}
_ONE_MESSAGE = 120


@dataclass(frozen=True)
class Explanation:
    verdict: Literal["explained", "not-enough-information", "no-build-failure"]
    causes: list[Finding]
    symptom: Hit | None = None
    """Where no cause is known: the first real error, or failing that the first sign of the failure."""
    shows_error: bool = False
    """Whether `symptom` is a real error, so that a fuller log would add nothing."""
    facts: Facts = field(default_factory=dict)
    remark: str | None = None
    """What opforge itself can do about it."""

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "causes": [cause.as_json() for cause in self.causes]}


def explain(stream: BinaryIO) -> Explanation:
    hits, has_text = scan(reading.blocks(stream))
    log = _Log(hits, {})
    if causes := log.causes():
        if remark := log.remark([catalogue.causes()[cause.id].stage for cause in causes]):
            leads = remark in (SERVED, _IMPORTS)
            causes = [cause.led_by(remark) if leads else cause.followed_by(remark) for cause in causes]
        return Explanation("explained", causes)
    if symptom := log.symptom():
        facts, remark = log.facts_at(symptom), log.remark(["build"])
        return Explanation("not-enough-information", [], symptom, "real-error" in log.marks, facts, remark)
    return Explanation("no-build-failure" if has_text else "not-enough-information", [])


def causes_in(output: str, facts: Facts) -> list[Finding]:
    """For the output of a step that is known to have failed, on a machine whose facts are known."""
    return _log_of(output, facts).causes()


def first_error(output: str) -> str:
    """For the output of a step that is known to have failed."""
    error = _log_of(output, {}).marks.get("real-error")
    return error.evidence if error else output.partition("\n")[0][:400]


def _log_of(output: str, facts: Facts) -> _Log:
    return _Log(scan(reading.blocks(io.BytesIO(output.encode(errors="replace"))))[0], facts)


class _Log:
    def __init__(self, hits: dict[Sign, Hit], known: Facts) -> None:
        self._hits = dict(sorted(hits.items(), key=lambda item: item[1].position))
        self.marks: dict[str, Hit] = {}
        # In the catalogue's order, so that a mark can depend on those above it.
        for sign in filter(hits.__contains__, catalogue.signs()):
            if sign.subject not in catalogue.causes() and sign.holds(self.marks):
                for mark in (sign.subject, *_IMPLIED.get(sign.subject, ())):
                    if mark not in self.marks or hits[sign].position < self.marks[mark].position:
                        self.marks[mark] = hits[sign]
        self.facts = {**log_facts.of_machine(hits, self.marks), **known}

    def facts_at(self, hit: Hit) -> dict[str, str]:
        package = log_facts.package_at(hit, self.marks)
        return self.facts | ({"package": package} if package else {})

    def _counts(self, sign: Sign) -> bool:
        error = self.marks.get("real-error")
        is_late = error and self._hits[sign].position > error.position + _ONE_MESSAGE
        return sign.subject in catalogue.causes() and sign.holds(self.marks) and not (sign.first and is_late)

    def causes(self) -> list[Finding]:
        firm, weak = (distinct(self._signalled(weak)) for weak in (False, True))
        reported = list(self._from_ds_report())
        if firm:
            # Beside another cause, a mismatch matters only if it is why that one arose.
            behind = [each for each in reported if each.id == "cuda-version-mismatch"]
            return distinct([*firm, *(behind if _FROM_AN_OLD_NVCC & {each.id for each in firm} else [])])
        if "symptom" not in self.marks and ("other-error" in self.marks or "built" in self.marks):
            reported = []
        # Guesses at several errors would mostly be guesses at what followed from the first.
        return distinct([*reported, *weak[:1]])

    def _signalled(self, weak: bool) -> Iterator[Finding]:
        matching = [(sign, hit) for sign, hit in self._hits.items() if sign.weak == weak and self._counts(sign)]
        for sign, hit in matching:
            facts = self.facts_at(hit)
            for _, other in filter(lambda item: item[0].subject == sign.subject, reversed(matching)):
                facts |= other.values
            id, guess = self._in_context(sign.subject), weak
            is_refused_arch = id == "nvcc-too-old-for-gpu" and "arch" in facts
            if is_refused_arch and (dropped := versions.was_dropped(facts["arch"], facts)) is not False:
                id, guess = "nvcc-dropped-arch", dropped is None
            if id == "nvcc-too-old-for-package" and versions.torch_has_the_needed_cuda(facts):
                id = "cuda-version-mismatch"
            yield finding(id, hit.evidence, facts, hit.line, guess)

    def _in_context(self, id: str) -> str:
        for cause in catalogue.causes().values():
            if any(id in others and mark in self.marks for mark, others in cause.instead_of.items()):
                return cause.id
        return id

    def _from_ds_report(self) -> Iterator[Finding]:
        def differ(first: str, second: str, parts: int) -> bool:
            known = [supported.numbers(self.facts[name])[:parts] for name in (first, second) if name in self.facts]
            return len(set(known)) == 2

        if (hit := self.marks.get("report-nvcc")) and differ("nvcc", "torch_cuda", 1):
            yield finding("cuda-version-mismatch", hit.evidence, self.facts, hit.line)
        # The versions at install time matter only to ops that were built then.
        prebuilt = "prebuilt" in self.marks
        maybe_prebuilt = not self.marks.keys() & {"op-table", "building", "compile-error"}
        other_cuda = differ("wheel_cuda", "torch_cuda", 1)
        if (prebuilt and (other_cuda or differ("wheel_torch", "torch", 2))) or (maybe_prebuilt and other_cuda):
            hit = next(hit for hit in self._hits.values() if "wheel_torch" in hit.values)
            facts = {name: value for name, value in self.facts.items() if other_cuda or name != "wheel_cuda"}
            facts["package"] = "deepspeed"
            yield finding("torch-version-mismatch", hit.evidence, facts, hit.line, guess=not prebuilt)

    def symptom(self) -> Hit | None:
        if "symptom" in self.marks:
            return self.marks.get("real-error", self.marks["symptom"])
        if self.marks.keys() & {"built", "succeeded", "other-error"}:
            return None
        return next((self.marks[mark] for mark in ("death", "building", "started") if mark in self.marks), None)

    def remark(self, stages: list[str]) -> str | None:
        marks = self.marks.keys()
        if "deepspeed" not in marks or marks & {"installing", "other-op", "namesake"}:
            return None
        if set(stages) != {"build"} or not marks & {"served-op", "importing-deepspeed"}:
            return None
        if upgrades := versions.too_old(self.facts):
            return f"To do without this build, upgrade {' and '.join(upgrades)}, and install opforge."
        return _IMPORTS if "importing-deepspeed" in marks else SERVED
