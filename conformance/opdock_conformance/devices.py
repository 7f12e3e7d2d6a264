"""The devices that the kit runs on."""

import contextlib

import tensorflow as tf

from opdock import Backend, Registry
from opdock_conformance.errors import UsageError


def configure() -> None:
    """Two logical CPUs, no fallback between devices, and true float32."""
    # Devices can only be set before TensorFlow's runtime starts. After that, those there serve.
    with contextlib.suppress(RuntimeError):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        for device in tf.config.list_physical_devices():
            # Otherwise the first worker takes all of a device's memory.
            with contextlib.suppress(ValueError):  # Only GPUs and pluggable devices have it.
                tf.config.experimental.set_memory_growth(device, True)
    tf.config.set_soft_device_placement(False)
    tf.config.experimental.enable_tensor_float_32_execution(False)


def of_backend(backend: Backend) -> list[str]:
    return [device.name for device in tf.config.list_logical_devices(backend.device_types[0])]


def alike(device: str) -> list[str]:
    """All devices of this one's type."""
    kind = tf.DeviceSpec.from_string(device).device_type
    return [other.name for other in tf.config.list_logical_devices(kind)]


def find(name: str, registry: Registry) -> tuple[Backend, str]:
    """The backend and the full name of a device given as, say, `/XPU:0` or `gpu`."""
    kind, _, index = name.rpartition("/")[2].removeprefix("device:").upper().partition(":")
    present = tf.config.list_logical_devices()
    for device in present:
        if device.name.endswith(f"/device:{kind}:{index or 0}"):
            known = (backend for backend in registry.backends() if kind in backend.device_types)
            return next(known, Backend(kind.lower(), (kind,))), device.name
    raise UsageError(f"there is no device {name} (present: {', '.join(d.name for d in present)})")


def same(a: str, b: str) -> bool:
    first, second = (tf.DeviceSpec.from_string(name) for name in (a, b))
    return (first.device_type, first.device_index or 0) == (
        second.device_type,
        second.device_index or 0,
    )
