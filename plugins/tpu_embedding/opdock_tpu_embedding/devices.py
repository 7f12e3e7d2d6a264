"""Device names, for an engine that lives in this process while its shards may not."""

import tensorflow as tf

from opdock import PlacementError
from opdock_tpu_embedding._tf_private import eager_context


def this_task() -> str:
    """The job, replica and task of this process, also once it has joined a cluster."""
    return str(eager_context().host_address_space())


def host_cpu() -> str:
    return f"{this_task()}/device:CPU:0"


def check_present(device: str) -> None:
    """Raise if the device is absent, since soft placement would silently move the shard."""
    present = [logical.name for logical in tf.config.list_logical_devices()]
    try:
        wanted = tf.DeviceSpec.from_string(device)
    except ValueError as error:
        raise PlacementError(f"{device!r} is not a device name: {error}") from None
    specs = (tf.DeviceSpec.from_string(name) for name in present)
    if not any(spec.make_merged_spec(wanted) == spec for spec in specs):
        raise PlacementError(f"there is no device {device!r} for a shard; present are {present}")
