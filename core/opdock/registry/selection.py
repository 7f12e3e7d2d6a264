"""Chooses among an op's kernels, and keeps the reason why each other one lost."""

from collections.abc import Mapping
from dataclasses import dataclass

from opdock.contracts.kernel import BUILT_IN_BACKENDS, Kernel
from opdock.declaration.invocation import Invocation
from opdock.errors import NoKernelError, PluginError
from opdock.registry.loading import Plugin


@dataclass(frozen=True)
class Request:
    op: str
    backend: str
    dtype: str | None = None
    name: str | None = None
    xla: bool = False
    call: Invocation | None = None

    def __str__(self) -> str:
        dtype = f" with {self.dtype}" if self.dtype else ""
        return f"{self.op} on {self.backend}{dtype}{' under XLA' if self.xla else ''}"


@dataclass(frozen=True)
class Candidate:
    kernel: Kernel
    plugin: Plugin
    lost: str | None
    """Why it is not the one, or None if it is."""

    def __str__(self) -> str:
        origin = ", ".join(filter(None, [f"plugin {self.plugin.name}", self.plugin.package]))
        return f"{self.kernel.name} ({origin}, priority {self.kernel.priority})"


@dataclass(frozen=True)
class Explanation:
    """Every kernel of an op, the winner first. In a tie, several have not lost and none wins."""

    request: Request
    candidates: tuple[Candidate, ...]

    @property
    def winner(self) -> Kernel | None:
        return self._leaders[0].kernel if len(self._leaders) == 1 else None

    @property
    def is_tie(self) -> bool:
        return len(self._leaders) > 1

    def resolve(self) -> Kernel:
        if self.winner:
            return self.winner
        raise (PluginError if self.is_tie else NoKernelError)(str(self))

    def __str__(self) -> str:
        if self.is_tie:
            outcome = "a tie; name one with .using(), or change a priority"
        elif self.winner:
            outcome = self.winner.name
        else:
            outcome = f"no kernel {self.request.name!r}" if self.request.name else "no kernel"
        first = "ties for first place" if self.is_tie else "wins"
        lines = [f"  {c} {f'loses: {c.lost}' if c.lost else first}" for c in self.candidates]
        return "\n".join([f"{self.request}: {outcome}", *lines])

    @property
    def _leaders(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.lost is None]


def select(request: Request, kernels: Mapping[Kernel, Plugin]) -> Explanation:
    lost = {kernel: _objection(kernel, request) for kernel in kernels}
    eligible = [kernel for kernel in kernels if lost[kernel] is None]
    if request.xla and any(kernel.xla for kernel in eligible):
        lost.update({k: "it does not compile under XLA" for k in eligible if not k.xla})
        eligible = [kernel for kernel in eligible if kernel.xla]
    best = max((kernel.priority for kernel in eligible), default=0)
    lost.update({k: f"its priority is below {best}" for k in eligible if k.priority < best})
    candidates = [Candidate(kernel, plugin, lost[kernel]) for kernel, plugin in kernels.items()]
    candidates.sort(key=lambda candidate: (candidate.lost is not None, -candidate.kernel.priority))
    return Explanation(request, tuple(candidates))


def _objection(kernel: Kernel, request: Request) -> str | None:
    if request.name not in (None, kernel.name):
        return f"{request.name!r} was asked for"
    if request.backend not in kernel.backends:
        if _vendor_serves(kernel, request):
            return None
        return f"it runs on {', '.join(kernel.backends) or 'no backend'}, not {request.backend}"
    if request.dtype and kernel.dtypes is not None and request.dtype not in kernel.dtypes:
        return f"it takes {', '.join(kernel.dtypes)}, not {request.dtype}"
    if request.name is None and kernel.defects and request.call:
        defect = kernel.defects(request.call)
        return defect and f"it has a known defect: {defect}"
    return None


def _vendor_serves(kernel: Kernel, request: Request) -> bool:
    """Device plugins register their kernels with TensorFlow, not with opdock."""
    if not kernel.is_native or any(b.name == request.backend for b in BUILT_IN_BACKENDS):
        return False
    from opdock.runtime import native

    return native.has_kernel(request.op, request.backend.upper(), request.dtype)
