"""A cause as it is shown: with its evidence, and with fixes filled in from the facts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opforge.doctor import catalogue, commands, versions
from opforge.host import supported

Facts = Mapping[str, str]
"""Versions, names and traits such as "windows". Those from a log have the catalogue's shapes, and paths are quoted."""

_SYSTEMS = {"linux", "windows", "macos"}
_ASK_TORCH = "$(python -c 'import torch; print(torch.version.cuda)')"
_USUAL_CACHE = '"${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions}"'


@dataclasses.dataclass(frozen=True)
class Finding:
    id: str
    line: int | None
    evidence: str
    summary: str
    fixes: tuple[str, ...]
    """Each is one line of prose, and then any commands."""

    def led_by(self, fix: str) -> Finding:
        return dataclasses.replace(self, fixes=(fix, *self.fixes))

    def without_line(self, scratch: str = "\0") -> Finding:
        """For output that the user does not have, from a folder whose name means nothing to them."""
        return dataclasses.replace(self, line=None, evidence=self.evidence.replace(scratch, "."))

    def followed_by(self, fix: str) -> Finding:
        return dataclasses.replace(self, fixes=(*self.fixes, fix))

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"fixes": list(self.fixes)}


def finding(id: str, evidence: str, facts: Facts, line: int | None = None, guess: bool = False) -> Finding:
    cause = catalogue.causes()[id]
    if cause.given.keys() & _SYSTEMS:
        facts = {name: value for name, value in facts.items() if name not in _SYSTEMS}
    values = _values({**facts, **cause.given})
    sentences = list(_filled([cause.summary, *cause.found], values))
    if guess:
        sentences.append("This is a guess: the log does not prove it.")
    traits = {*values, *(f"{name}={value}" for name, value in values.items())}
    fixes = _filled((fix.text for fix in cause.fixes if fix.holds(traits)), values)
    return Finding(id, line, evidence, " ".join(sentences), tuple(commands.adapted(fix, values) for fix in fixes))


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first of each cause, without those that another one accounts for."""
    first: dict[str, Finding] = {}
    for each in findings:
        first.setdefault(each.id, each)
    replaced = {other for id in first for other in catalogue.causes()[id].replaces}
    return [each for each in first.values() if each.id not in replaced]


def _filled(templates: Iterable[str], values: Facts) -> Iterator[str]:
    for template in templates:
        try:
            yield template.format_map(values)
        except KeyError:
            continue


def _values(facts: Facts) -> Facts:
    values = {
        "cache": _USUAL_CACHE,
        "gcc": str(versions.suitable_gcc(facts)),
        "python_or_3": facts.get("python", "3"),
        "torch_cuda_shell": facts.get("torch_cuda", _ASK_TORCH),
        "torch_cuda_words": f"CUDA {facts['torch_cuda']}" if "torch_cuda" in facts else "torch's version of CUDA",
    }
    if not facts.keys() & _SYSTEMS:
        values["linux"] = ""
    values["package_words"] = facts.get("package", "the package")
    if (package := catalogue.vocabulary("packages").get(facts.get("package", ""))) is not None:
        values |= {name: text for name, text in package.items() if name != "modules"}
        # A name that only a log gave may be somebody else's on PyPI.
        values |= {} if "repository" in package else {"pypi": facts["package"]}
    if cuda := facts.get("torch_cuda") or facts.get("wheel_cuda") or versions.usual_cuda(facts.get("torch")):
        values["index"] = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    release = facts.get("torch_release") or (f"{facts['torch']}.*" if facts.get("torch", "").count(".") == 1 else "")
    values["torch_pin"] = f'"torch=={release}"' if release else "torch"
    values["torch_words"] = f"torch {facts['torch']}" if "torch" in facts else "your torch"
    values["python_words"] = f"Python {facts['python']}" if "python" in facts else "your Python"
    if "nvcc" in facts:
        values["nvcc_major"] = str(supported.numbers(facts["nvcc"])[0])
    if needed := versions.first_cuda_for(facts["arch"]) if "arch" in facts else facts.get("cuda_needed"):
        # NVIDIA's conda channel has whole toolkits from 11.3 on.
        values["cuda_to_install"] = max(needed, facts.get("torch_cuda", "11.8"), "11.3", key=supported.numbers)
        values["cuda_for_arch"] = needed
    # What the binary and torch agree on is not worth a sentence.
    pairs = {"wheel_torch": "torch", "wheel_cuda": "torch_cuda"}
    agreed = {name for name, other in pairs.items() if facts.get(name) == facts.get(other)}
    return values | {name: value for name, value in facts.items() if name not in agreed}
