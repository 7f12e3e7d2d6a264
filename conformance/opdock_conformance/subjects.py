"""Which dtypes of a kernel are judged on a device. Planning and the workers both ask here."""

import functools

import tensorflow as tf

from opdock import Kernel, Registry
from opdock.extend.tensorflow import KernelTable
from opdock_conformance import variants
from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options
from opdock_conformance.results import Task
from opdock_conformance.subject import Subject, has_generator
from opdock_conformance.variables import with_variables
from opdock_conformance.variants import Variant


class Subjects:
    def __init__(self, registry: Registry, options: Options) -> None:
        self.registry, self.options = registry, options
        self._variants: dict[tuple[Kernel, str], list[Variant]] = {}

    @functools.cached_property
    def _table(self) -> KernelTable:
        self.registry.kernels()  # A plugin may load an op library.
        return KernelTable()

    def variants(self, kernel: Kernel, device_type: str) -> list[Variant]:
        """Those in which the kernel may run on this type of device, the main one first."""
        if (kernel, device_type) not in self._variants:
            spec = self.registry.spec(kernel.op_name)
            if has_generator(self.registry, kernel.op_name):
                found = variants.of_generator(kernel, spec, self._table, device_type)
                if with_variables(spec.op.schema) is not spec.op.schema:
                    found = [v for v in found if self._has_variables(device_type, v.dtype)]
            else:
                found = variants.of_declaration(kernel, spec.op.schema)
            self._variants[kernel, device_type] = found
        return self._variants[kernel, device_type]

    def _has_variables(self, device_type: str, dtype: str) -> bool:
        """A GPU has kernels that update int32 variables, and no such variable to run them on."""
        return self._table.has_kernel("VarHandleOp", device_type, {"dtype": dtype})

    def subject(self, kernel: Kernel, variant: Variant, device: str, device_type: str) -> Subject:
        is_first = self.variants(kernel, device_type)[:1] == [variant]
        return Subject(self.registry, kernel, variant, device, self.options, is_first)

    def of_task(self, task: Task) -> Subject:
        device = task.device or ""
        device_type = tf.DeviceSpec.from_string(device).device_type
        has_t = "T" in self.registry.op(task.op).schema.attributes
        dtype = task.dtype if has_t else None
        kernel = self.registry.resolve(task.op, task.backend, dtype, name=task.kernel, eager=True)
        for variant in self.variants(kernel, device_type):
            if variant.dtype == task.dtype and variant.types == task.types:
                return self.subject(kernel, variant, device, device_type)
        raise UsageError(f"{task.op}: kernel {task.kernel!r} is not judged in {task.dtype} here")
