"""Decides where a call runs, and with which kernel. Nothing here falls back silently."""

from collections.abc import Iterable
from dataclasses import replace

import tensorflow as tf

from opdock.contracts.kernel import Backend, Kernel
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Settings
from opdock.errors import NoKernelError, PlacementError
from opdock.registry.registry import Registry
from opdock.registry.selection import Request
from opdock.runtime import _tf_private

_FIELDS = ("job", "replica", "task", "device_type", "device_index")


def checked_device(op: str, device: str, registry: Registry) -> str:
    """The full name of a device that is present."""
    spec = _parse(op, device)
    _backends_of(op, spec, registry)
    return str(spec.to_string())


def place(
    call: Invocation,
    settings: Settings,
    variable_devices: Iterable[str],
    registry: Registry,
    any_backend: bool = False,
) -> tuple[Kernel, str | None]:
    """The kernel, and the device scope to run it in if it needs one.

    With `any_backend`, a kernel asked for by name may be for a device that only the machine
    which runs the graph has.
    """
    op = call.schema.name
    enclosing = _parse(op, _tf_private.enclosing_device())
    target = settings.device and _parse(op, settings.device).to_string()
    if not target:
        _backends_of(op, enclosing, registry)  # It must be present even if variables overrule it.
    pin = _home(op, target, variable_devices) or target
    spec = enclosing.make_merged_spec(_parse(op, pin)) if pin else enclosing
    backends = _backends_of(op, spec, registry)
    present = len(backends)
    if any_backend and settings.kernel and spec.device_type is None:
        backends += [backend for backend in registry.backends() if backend not in backends]

    xla = not tf.executing_eagerly() and _tf_private.inside_xla()
    request = Request(op, "", call.dtype, settings.kernel, xla, call)
    refusals = []
    for backend in backends:
        explanation = registry._select(replace(request, backend=backend.name))
        if explanation.winner or explanation.is_tie:
            kernel = explanation.resolve()
            # TensorFlow puts its own op where it has a kernel, but would scatter a composed one.
            if present > 1 and not kernel.is_native:
                pin = spec.replace(device_type=backend.device_types[0], device_index=0).to_string()
            return kernel, pin
        refusals.append(str(explanation))
    raise NoKernelError("\n".join(refusals))


def _home(op: str, target: str | None, variable_devices: Iterable[str]) -> str | None:
    """The device of the call's variables, which cannot move."""
    home, *others = list(dict.fromkeys(filter(None, variable_devices))) or [""]
    if not home:
        return None
    for other in others:
        if not _agree(_parse(op, home), _parse(op, other)):
            raise PlacementError(
                f"{op}: its variables are on {home} and {other}, expected one device"
            )
    if target and not _agree(_parse(op, home), _parse(op, target)):
        raise PlacementError(f"{op}: {target} was asked for, but its variables are on {home}")
    return home


def _backends_of(op: str, spec: tf.DeviceSpec, registry: Registry) -> list[Backend]:
    """The backends of the present devices that `spec` may mean, best first."""
    devices = tf.config.list_logical_devices()
    local = tf.DeviceSpec(job="localhost", replica=0, task=0)
    present = [local.make_merged_spec(tf.DeviceSpec.from_string(d.name)) for d in devices]
    known = {kind: backend for backend in registry.backends() for kind in backend.device_types}
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # A v1 Graph gets its devices from the Session that runs it, perhaps on other machines.
        if spec.job not in (None, "localhost"):
            present = [spec if spec.device_type else tf.DeviceSpec(device_type="CPU")]
        spec = tf.DeviceSpec(device_type=spec.device_type)
    elif spec.device_type in known and spec.device_type != known[spec.device_type].device_types[0]:
        spec = tf.DeviceSpec(device_type=known[spec.device_type].device_types[0])
    kinds = dict.fromkeys(device.device_type for device in present if _agree(spec, device))
    if not kinds:
        names = ", ".join(device.name for device in devices)
        raise PlacementError(f"{op}: there is no device {spec.to_string()} (present: {names})")
    backends = [known.get(kind) or Backend(kind.lower(), (kind,)) for kind in kinds]
    return sorted(
        {backend.name: backend for backend in backends}.values(),
        key=lambda backend: -backend.priority,
    )


def _parse(op: str, device: str) -> tf.DeviceSpec:
    try:
        return tf.DeviceSpec.from_string(device)
    except (ValueError, IndexError):
        # TensorFlow reads the short form, such as /XPU:0, only for the types that it has.
        if "device:" not in device and device.count(":") == 1:
            return _parse(op, f"/device:{device.lstrip('/')}")
        raise PlacementError(
            f"{op}: the device is {device!r}, expected a name such as '/GPU:0'"
        ) from None


def _agree(a: tf.DeviceSpec, b: tf.DeviceSpec) -> bool:
    pairs = ((getattr(a, field), getattr(b, field)) for field in _FIELDS)
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)
