"""Device names: how they are read, and which of the present devices one may mean."""

from collections.abc import Iterable

import tensorflow as tf

from opdock.contracts.kernel import Backend
from opdock.errors import PlacementError

_FIELDS = ("job", "replica", "task", "device_type", "device_index")

# A process that is in no cluster is task 0 of the job localhost.
_THIS_PROCESS = tf.DeviceSpec(job="localhost", replica=0, task=0)


def parse_device(name: str | tf.DeviceSpec) -> tf.DeviceSpec:
    """Read a full or partial name, such as `/job:worker/device:GPU:1` or `/XPU:0`."""
    if not isinstance(name, str):
        return name
    try:
        return tf.DeviceSpec.from_string(name)
    except (ValueError, IndexError):
        # TensorFlow reads the short form, such as /XPU:0, only for the types that it has.
        if "device:" not in name and name.count(":") == 1:
            return parse_device(f"/device:{name.lstrip('/')}")
        raise PlacementError(f"the device is {name!r}, expected a name such as '/GPU:0'") from None


def devices_agree(first: str | tf.DeviceSpec, second: str | tf.DeviceSpec) -> bool:
    """Whether two names can mean one device: they agree in every part that both give."""
    specs = parse_device(first), parse_device(second)
    return all(len({getattr(spec, part) for spec in specs} - {None}) <= 1 for part in _FIELDS)


def matching_devices(name: str | tf.DeviceSpec = "") -> list[tf.config.LogicalDevice]:
    """The present devices that a full or partial name may mean, in TensorFlow's order."""
    wanted = parse_device(name)
    return [
        device
        for device in tf.config.list_logical_devices()
        if devices_agree(wanted, _THIS_PROCESS.make_merged_spec(parse_device(device.name)))
    ]


def backend_of(device_type: str, backends: Iterable[Backend]) -> Backend:
    """The backend of a type of device. A vendor's type that no plugin names gets its own."""
    known = {kind: backend for backend in backends for kind in backend.device_types}
    return known.get(device_type) or Backend(device_type.lower(), (device_type,))
