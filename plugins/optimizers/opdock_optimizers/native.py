"""TensorFlow's own kernels, on the devices and with the dtypes that its kernel table lists."""

from collections.abc import Iterable

from opdock import Kernel, Op
from opdock.extend.tensorflow import KernelTable
from opdock_optimizers import defects


def kernels(ops: Iterable[type[Op]]) -> list[Kernel]:
    table = KernelTable()
    return [_kernel(op, table) for op in ops]


def _kernel(op: type[Op], table: KernelTable) -> Kernel:
    name = op.schema.name
    backends = ("cpu", "gpu") if table.has_kernel(name, "GPU") else ("cpu",)

    def is_on_some_device(dtype: str) -> bool:
        return any(table.has_kernel(name, device, {"T": dtype}) for device in ("CPU", "GPU"))

    return Kernel.native(
        name,
        backends=backends,
        dtypes=tuple(filter(is_on_some_device, op.schema.dtypes)),
        xla="Sparse" not in name and name != "ResourceApplyAdamWithAmsgrad",
        defects=defects.of_native(name, backends),
    )
