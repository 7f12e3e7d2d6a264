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
    return Kernel.native(
        name,
        backends=("cpu", "gpu") if table.has_kernel(name, "GPU") else ("cpu",),
        dtypes=tuple(t for t in op.schema.dtypes if table.has_kernel(name, "CPU", {"T": t})),
        xla="Sparse" not in name and name != "ResourceApplyAdamWithAmsgrad",
        defects=defects.of_native(name),
    )
