"""The kernel under test, on one device and with one choice of dtypes."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from opdock import Arg, Kernel, Op, OpSpec, Registry, Schema, Tolerance, TypeAttr
from opdock.extend.testing import numbers
from opdock_conformance.compare import EXACT, TOLERANCES
from opdock_conformance.options import Options
from opdock_conformance.sampling.cases import as_kernels_get_it
from opdock_conformance.sampling.converted import ConvertedSampler
from opdock_conformance.sampling.declared import DeclaredSampler
from opdock_conformance.sampling.generated import GeneratedSampler
from opdock_conformance.sampling.sampler import Sampler
from opdock_conformance.variables import with_variables
from opdock_conformance.variants import Variant, main_type_attr


@dataclass
class Subject:
    registry: Registry
    kernel: Kernel
    variant: Variant
    device: str
    options: Options
    is_first: bool = True
    """It is the kernel's first variant, on which the quick profile spends most of its cases."""
    exercised: set[tuple[str, str]] = field(default_factory=set)
    """Each attribute, with the repr of each value that a case gave it."""
    memo: dict[object, Any] = field(default_factory=dict)
    """Work that several checks share."""
    slack_elements: int = 0
    """How many elements have passed only through slack."""

    @functools.cached_property
    def spec(self) -> OpSpec:
        return self.registry.spec(self.kernel.op_name)

    @functools.cached_property
    def schema(self) -> Schema:
        return with_variables(self.spec.op.schema)

    @functools.cached_property
    def is_declared(self) -> bool:
        """Whether a plugin declares the op, so that builders validate its shapes and values."""
        return self.kernel.op_name not in self.registry.named_specs()

    @property
    def is_plain_node(self) -> bool:
        """Whether a call is one node of TensorFlow's own, with nothing of opdock around it."""
        return self.kernel.is_native and not self.is_declared

    @functools.cached_property
    def sampler(self) -> Sampler:
        if not self.is_generated:
            return DeclaredSampler(self)
        return ConvertedSampler(self) if self.kernel.only_when_named else GeneratedSampler(self)

    @property
    def is_generated(self) -> bool:
        return has_generator(self.registry, self.kernel.op_name)

    # Dtypes.

    @property
    def dtype(self) -> str:
        return self.variant.dtype

    @property
    def types(self) -> Mapping[str, str]:
        return self.variant.types

    @functools.cached_property
    def all_types(self) -> Mapping[str, str]:
        """The type attributes that all cases share, the main one included."""
        main = main_type_attr(self.schema) if self.is_generated else "T"
        return {main: self.dtype, **self.types} if main in self.schema.attributes else {}

    def dtypes_of(self, arg: Arg) -> tuple[str, ...]:
        """The dtypes that an input or output has in this subject's cases."""
        if arg.dtype == "resource":
            return (self.dtype,)
        if arg.dtype in self.all_types:
            return (self.all_types[arg.dtype],)
        attr = self.schema.attributes.get(arg.dtype)
        return attr.allowed if isinstance(attr, TypeAttr) else (arg.dtype,)

    def is_inexact(self, arg: Arg) -> bool:
        return any(map(numbers.is_inexact, self.dtypes_of(arg)))

    # How many cases it gets.

    @property
    def is_full(self) -> bool:
        return self.options.profile == "full"

    @property
    def has_first_types(self) -> bool:
        return self.variant.has_first_types

    @property
    def gets_every_case(self) -> bool:
        """The quick profile runs all checks and cases for one dtype, and some for the others."""
        return self.is_first or (self.is_full and self.has_first_types)

    def scaled(self, count: int) -> int:
        """A number of cases, adjusted to what the op's spec can afford."""
        return math.ceil(count * self.spec.effort)

    # Calls.

    @functools.cached_property
    def plain_builder(self) -> Op:
        """With this kernel and device, and no attribute set."""
        return self.builder({})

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

    def note(self, attrs: Mapping[str, Any]) -> None:
        """Record the attribute values of a case that ran."""
        defaults = {name: attr.default for name, attr in self.schema.attributes.items()}
        values = {**defaults, **attrs}.items()
        self.exercised.update((name, repr(as_kernels_get_it(value))) for name, value in values)

    # Tolerances.

    def declared_tolerance(self, dtype: str) -> Tolerance | None:
        """The tolerance that the user's file or the kernel sets in place of the kit's."""
        for entry in self.options.tolerances:
            if fnmatchcase(self.schema.name, entry.op) and fnmatchcase(dtype, entry.dtype):
                return Tolerance(entry.rtol, entry.atol)
        own = self.kernel.tolerances.get(dtype)
        return Tolerance(*own) if own else None

    def tolerance(self, dtype: str) -> Tolerance:
        return self.declared_tolerance(dtype) or TOLERANCES.get(dtype, EXACT)


def has_generator(registry: Registry, op: str) -> bool:
    """Whether the op's cases come from a sample generator, and not from its declaration."""
    return op in registry.named_specs() or registry.spec(op).samples is not None
