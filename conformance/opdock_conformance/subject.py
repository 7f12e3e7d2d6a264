"""The kernel under test, on one device and with one dtype."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock import Kernel, Op, OpSpec, Registry, Schema, Tolerance
from opdock_conformance.compare import EXACT, TOLERANCES, epsilon, is_inexact
from opdock_conformance.options import Options


@dataclass
class Subject:
    registry: Registry
    kernel: Kernel
    dtype: str
    device: str
    options: Options
    exercised: set[tuple[str, str]] = field(default_factory=set)
    """Each attribute, with the repr of each value that a case gave it."""
    memo: dict[object, Any] = field(default_factory=dict)
    """Work that several checks share."""

    @property
    def spec(self) -> OpSpec:
        return self.registry.spec(self.kernel.op_name)

    @property
    def schema(self) -> Schema:
        return self.spec.op.schema

    @property
    def is_full(self) -> bool:
        return self.options.profile == "full"

    @property
    def is_thorough(self) -> bool:
        """The quick profile spends most of its cases on one dtype."""
        return self.is_full or self.dtype == dtypes_of(self.kernel, self.schema)[0]

    @property
    def takes_extremes(self) -> bool:
        """In half precision long sums and large squares overflow, whatever the kernel."""
        return self.is_full and (not is_inexact(self.dtype) or epsilon(self.dtype) < 1e-4)

    def builder(self, attrs: Mapping[str, Any], op: str | None = None) -> Op:
        """For another op, its kernel of the same name is used if it has one."""
        name = op or self.schema.name
        builder = self.registry.op(name)(**attrs).target_device_name(self.device)
        if any(kernel.name == self.kernel.name for kernel in self.registry.kernels(name)):
            return builder.using(self.kernel.name)
        return builder

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        """Another op's outputs as arrays. Attributes that it lacks or infers are left out."""
        schema = self.registry.op(op).schema
        own = {k: v for k, v in attrs.items() if k in schema.attributes.keys() - schema.inferred}
        outputs = self.builder(own, op).call(**inputs)
        args = schema.output_args.values()
        return outputs._make(
            arg.map(lambda t: np.array(t.numpy()), o) for arg, o in zip(args, outputs, strict=True)
        )

    def tolerance(self, dtype: str) -> Tolerance:
        return Tolerance(*self.kernel.tolerances.get(dtype) or TOLERANCES.get(dtype, EXACT))

    def rng(self, purpose: str) -> np.random.Generator:
        """The same for every kernel of the op, so that all meet the same cases."""
        text = f"{self.schema.name}/{self.dtype}/{purpose}"
        return np.random.default_rng([self.options.seed, zlib.crc32(text.encode())])

    def note(self, attrs: Mapping[str, Any]) -> None:
        defaults = {name: attr.default for name, attr in self.schema.attributes.items()}
        self.exercised.update((name, repr(value)) for name, value in {**defaults, **attrs}.items())


def dtypes_of(kernel: Kernel, schema: Schema) -> list[str]:
    """The dtypes to judge, float32 first. An op with no T is filed under one of its tensors'."""
    if "T" in schema.attributes:
        dtypes = list(kernel.dtypes or schema.dtypes or ["float32"])
        return sorted(dtypes, key=lambda dtype: dtype != "float32")
    args = [*schema.output_args.values(), *schema.input_args.values()]
    fixed = [arg.dtype for arg in args if arg.dtype not in schema.attributes]
    return ["float32" if "float32" in fixed or not fixed else fixed[0]]
