"""Try the toolchain that a build would use and, if it fails, look for one that works."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opforge.doctor.findings import Finding
from opforge.doctor.toolchain import discovery
from opforge.doctor.toolchain.build_setup import Setup
from opforge.doctor.toolchain.probes import Prober, Settings
from opforge.host import supported

_EXPLICIT = {"CXX": ("CXX",), "CC": ("CC",), "CUDA_HOME": ("CUDA_HOME", "CUDA_PATH")}


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    """What is wrong with the toolchain as it is set up."""
    settings: dict[str, str] = field(default_factory=dict)
    """Changes that were tried, and that remove some or all of `findings`."""
    works: bool = True
    """Whether, with `settings`, every probe passes."""

    def overrides(self) -> list[str]:
        """The variables that the user has set and `settings` would change."""
        return [name for name in self.settings if any(map(os.environ.get, _EXPLICIT.get(name, ())))]

    def exports(self) -> list[str]:
        return [f"export {name}={_for_shell(name, value)}" for name, value in self.settings.items()]

    def with_workaround(self) -> list[Finding]:
        if not (self.works and self.settings):
            return self.findings
        workaround = "\n".join(["These settings were tried on this machine, and work:", *self.exports()])
        return [each.led_by(workaround) for each in self.findings]


def _for_shell(name: str, value: str) -> str:
    old = os.environ.get("PATH", "")
    if name != "PATH" or not old or old not in value:
        return shlex.quote(value)
    return '"$PATH"'.join(shlex.quote(part) if part else "" for part in value.split(old, 1))


def _with_folder(settings: Settings, folder: Path, first: bool = False) -> dict[str, str]:
    path = settings.get("PATH", os.environ.get("PATH", os.defpath))
    if not first and str(folder) in path.split(os.pathsep):
        return dict(settings)
    return {**settings, "PATH": os.pathsep.join((str(folder), path) if first else (path, str(folder)))}


@contextlib.contextmanager
def examining(setup: Setup) -> Iterator[Examination]:
    with tempfile.TemporaryDirectory(prefix="opforge-") as scratch:
        yield Examination(Prober(setup, Path(scratch)))


class Examination:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    @functools.cached_property
    def compilers(self) -> dict[Path, str | None]:
        """With their versions. GCC comes first, newest first, as torch is built with it."""
        found = {path: self._prober.compiler_version([str(path)], {}) for path in discovery.compilers()}
        ranks = {path: ("clang" not in path.name, supported.numbers(found[path] or "")) for path in found}
        return {path: found[path] for path in sorted(found, key=ranks.__getitem__, reverse=True)}

    @functools.cached_property
    def toolkits(self) -> dict[Path, str | None]:
        return {home: self._prober.toolkit_version(home) for home in discovery.toolkits()}

    def _other_compilers(self, settings: Settings, *variables: str) -> Iterator[dict[str, str]]:
        for path in filter(self.compilers.get, self.compilers):
            values = {"CXX": str(path), "CC": str(discovery.c_compiler_beside(path))}
            # GCC looks for its assembler and linker on PATH.
            yield _with_folder({**settings, **{name: values[name] for name in variables}}, path.parent)

    @functools.cached_property
    def cxx(self) -> Diagnosis:
        prober = self._prober
        result = Diagnosis(headers := prober.python_headers(), works=not headers)
        # Where CC is the user's, CUDA's probe decides whether it can stay.
        variables = ("CXX",) if os.environ.get("CC") else ("CXX", "CC")
        _find_workaround(result, prober.cxx, self._other_compilers({}, *variables))
        others = (
            _with_folder(result.settings, path.parent, first) for path in discovery.ninjas() for first in (False, True)
        )
        _find_workaround(result, prober.ninja, others, current={})
        return result

    @functools.cached_property
    def cuda(self) -> Diagnosis:
        """Includes what `cxx` found."""
        prober, cxx = self._prober, self.cxx
        result = Diagnosis([*cxx.findings, *prober.architectures()], dict(cxx.settings))
        result.works = cxx.works and not prober.setup.arch_error
        if not (cxx.works and prober.setup.torch_cuda):
            result.findings += prober.toolkit({})
            result.works = False
            return result

        def probe(settings: Settings) -> list[Finding]:
            return prober.toolkit(settings) or prober.cuda(settings)

        _find_workaround(result, probe, self._combinations(cxx.settings))
        return result

    def _combinations(self, settings: Settings) -> Iterator[dict[str, str]]:
        """The fewer changes, the earlier."""
        wanted = supported.numbers(self._prober.setup.torch_cuda or "")
        found = {home: supported.numbers(version) for home, version in self.toolkits.items() if version}
        homes = sorted(found, key=lambda home: (found[home] != wanted, [-part for part in found[home]]))
        present = os.path.realpath(self._prober.cuda_home({}) or os.devnull)
        if not self._prober.toolkit(settings):
            yield from self._other_compilers(settings, "CC")
        for home in homes:
            if found[home][0] == wanted[0] and os.path.realpath(home) != present:
                yield (moved := {**settings, "CUDA_HOME": str(home)})
                yield from self._other_compilers(moved, "CC")

    def for_op(self, name: str, needs_cuda: bool) -> Diagnosis:
        base = self.cuda if needs_cuda else self.cxx
        if name in ("async_io", "gds") and self.cxx.works and (missing := self._prober.libaio(base.settings)):
            return Diagnosis([*base.findings, *missing], base.settings, works=False)
        return base


def _find_workaround(
    result: Diagnosis,
    probe: Callable[[Settings], list[Finding]],
    alternatives: Iterable[Settings],
    current: Settings | None = None,
) -> None:
    """Add the probe's findings to the result, and the first of the alternatives that has none."""
    if not (findings := probe(result.settings if current is None else current)):
        return
    result.findings += findings
    if (working := next((settings for settings in alternatives if not probe(settings)), None)) is None:
        result.works = False
    else:
        result.settings = dict(working)
