"""The kernel under test, on one device and with one choice of dtypes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from opdock import Array, Invocation, Kernel, Op, OpSpec, Registry, Schema, Tolerance, TypeAttr
from opdock.extend import Arg
from opdock.extend.tensorflow import backend_of, parse_device
from opdock.extend.testing import allowance, allowing, numbers
from opdock.testing import EXACT, IDENTICAL, Close, Comparison
from opdock_conformance.options import Options
from opdock_conformance.results import DeclaredTolerance
from opdock_conformance.sampling.budget import Budget, Standing
from opdock_conformance.sampling.cases import Case, as_kernels_get_it
from opdock_conformance.sampling.from_declaration import FromDeclaration
from opdock_conformance.sampling.requests import Requests
from opdock_conformance.sampling.runtime_requests import RuntimeRequests
from opdock_conformance.sampling.sampler import Sampler, generator_of
from opdock_conformance.sampling.variables import with_variables
from opdock_conformance.subject.dtypes import Variant, has_generator, main_type_attr

_T = TypeVar("_T")


@dataclass
class Tally:
    """What a check's cases showed besides passing or failing."""

    exercised: set[tuple[str, str]] = field(default_factory=set)
    """Each attribute, with the repr of each value that a case gave it."""
    slack_elements: int = 0
    declared_tolerance: Tolerance | None = None
    """The tolerance that was used in place of the kit's own."""
    ulps: float | None = None
    """The worst error of an element that was compared with the reference."""

    def note_ulps(self, ulps: float | None) -> None:
        if ulps is not None:
            self.ulps = max(ulps, self.ulps or 0.0)


@dataclass(eq=False)
class Subject:
    registry: Registry
    kernel: Kernel
    variant: Variant
    device: str
    options: Options
    tolerances: Sequence[DeclaredTolerance] = ()
    """Those in the user's file."""
    tally: Tally = field(default_factory=Tally)

    @functools.cached_property
    def spec(self) -> OpSpec:
        """With the comparison for this device."""
        spec = self.registry.spec(self.kernel.op_name)
        if not (spec.compare_on and self.device):  # An absent device has no name.
            return spec
        backend = backend_of(parse_device(self.device).device_type, self.registry.backends())
        return replace(spec, compare=spec.compare_on.get(backend.name, spec.compare))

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

    @property
    def is_stock(self) -> bool:
        """Whether it is the registered kernel of one of TensorFlow's own ops."""
        return self.kernel.is_native and hasattr(tf.raw_ops, self.schema.name)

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
        main = main_type_attr(self.schema) if self._has_generator else "T"
        return {main: self.dtype, **self.types} if main in self.schema.attributes else {}

    def dtypes_of(self, arg: Arg) -> tuple[str, ...]:
        """The dtypes that an input or output has in this subject's cases."""
        if arg.dtype == "resource":
            return (self.dtype,)
        if arg.dtype in self.all_types:
            return (self.all_types[arg.dtype],)
        attr = self.schema.attributes.get(arg.dtype)
        return attr.allowed if isinstance(attr, TypeAttr) else (arg.dtype,)

    @functools.cached_property
    def quantized_inputs(self) -> Mapping[str, str]:
        """The dtype of each quantized input, which its array of plain integers does not tell."""
        return {
            name: dtypes[0]
            for name, arg in self.schema.input_args.items()
            if (dtypes := self.dtypes_of(arg)) and {*dtypes} <= {*numbers.QUANTIZED_DTYPES}
        }

    def is_inexact(self, arg: Arg) -> bool:
        return any(map(numbers.is_inexact, self.dtypes_of(arg)))

    # Cases.

    @property
    def is_full(self) -> bool:
        return self.options.profile == "full"

    @property
    def standing(self) -> Standing:
        return self.variant.standing

    @functools.cached_property
    def budget(self) -> Budget:
        # An op that only moves values has one kernel for all dtypes, but for their width.
        is_moved_again = self.spec.compare == IDENTICAL and self.standing > Standing.FIRST_DTYPE
        repeats = is_moved_again or self.kernel.is_wrapper
        return Budget(
            self.standing, self.is_full, self.kernel.is_runtime, self.spec.effort, repeats
        )

    @functools.cached_property
    def sampler(self) -> Sampler:
        generator = generator_of(self.spec)
        if not self._has_generator:
            generator = FromDeclaration(self.spec, self.run, self._serves)
        types, is_declared = self.all_types, self.is_declared
        return Sampler(self.schema, generator, self.dtype, types, is_declared, self._run_if_served)

    @functools.cached_property
    def requests(self) -> Requests:
        kind = RuntimeRequests if self.kernel.is_runtime else Requests
        return kind(self.sampler, self.spec, self.budget, self.options.seed, self.options.sizes)

    @property
    def _has_generator(self) -> bool:
        return has_generator(self.registry, self.kernel.op_name)

    def _serves(self, attrs: Mapping[str, Any]) -> bool:
        unsupported = self.kernel.unsupported
        return not (
            unsupported and unsupported(Invocation.hypothetical(self.schema, attrs, self.dtype))
        )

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

    def _run_if_served(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        try:
            return self.run(op, attrs, inputs)
        except Exception:  # That op's own checks judge its errors.
            return None

    def note(self, attrs: Mapping[str, Any]) -> None:
        """Record the attribute values of a case that ran."""
        defaults = {name: attr.default for name, attr in self.schema.attributes.items()}
        values = {**defaults, **attrs, **self.all_types}.items()
        self.tally.exercised.update((name, repr(as_kernels_get_it(v))) for name, v in values)

    # Comparisons.

    def comparison(self, output: str, dtype: str) -> Comparison:
        """The op's comparison for this output, or a declared tolerance in its place."""
        chosen = self.spec.compare
        own: Comparison = chosen.get(output, EXACT) if isinstance(chosen, Mapping) else chosen
        own = own or Close()
        close = self.close(dtype)
        if close.tolerance is None:
            return own
        kept = ("slack", "any_formula", "within", "also_right")
        return replace(close, **{name: getattr(own, name) for name in kept})

    def close(self, dtype: str) -> Close:
        """The default comparison, with the tolerance that the user's file or the kernel sets."""
        in_file = (
            Tolerance(entry.rtol, entry.atol)
            for entry in self.tolerances
            if fnmatchcase(self.schema.name, entry.op) and fnmatchcase(dtype, entry.dtype)
        )
        declared = next(in_file, self.kernel.tolerances.get(dtype))
        if declared is None or not numbers.is_inexact(dtype):
            return Close()
        self.tally.declared_tolerance = Tolerance(*declared)
        return Close(Tolerance(*declared))

    def with_declared_tolerance(self) -> AbstractContextManager[None]:
        """For comparison functions and plugins' checks, which have bounds of their own."""

        def declared(got: Array, expected: Array) -> Array | float:
            # They may compare a product of the outputs, which they have computed in float64.
            dtype = self.dtype if numbers.is_inexact(self.dtype) else numbers.name_of(got.dtype)
            tolerance = self.close(dtype).tolerance
            return allowance(numbers.widen(expected), tolerance) if tolerance else 0.0

        return allowing(declared)

    def tolerance(self, dtype: str) -> Tolerance:
        return self.close(dtype).bounds(dtype)


def shared(work: Callable[[Subject, Case], _T]) -> Callable[[Subject, Case], _T]:
    """Do the work once for each drawn case of the latest subject, since several checks want it."""
    results_of: Callable[[Subject], dict[str, _T]] = functools.lru_cache(1)(lambda subject: {})

    @functools.wraps(work)
    def remembered(subject: Subject, case: Case) -> _T:
        if not case.is_as_drawn:
            return work(subject, case)
        results, key = results_of(subject), repr(case.request)
        if key not in results:
            results[key] = work(subject, case)
        return results[key]

    return remembered
