"""Tests one node of a model on made-up inputs. Only the scripts of release 0.2 come here."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from opdock import Kernel, Registry, TypeAttr, UnsupportedError
from opdock.extend.models import NodeCall
from opdock.extend.tensorflow import KernelTable, backend_of, parse_device
from opdock.extend.testing import numbers
from opdock_conformance.checks.values import between_modes
from opdock_conformance.execution.feed import arrays
from opdock_conformance.model.converters import kernel_for
from opdock_conformance.model.node_cases import cases
from opdock_conformance.oracle.arrays import Observation, compare_all
from opdock_conformance.oracle.failures import Failure, KitError, NotApplicable
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.dtypes import Variant, fixed_dtype, main_type_attr
from opdock_conformance.subject.subjects import Subjects

_CPU = "/CPU:0"


def variant_of(registry: Registry, call: NodeCall) -> Variant:
    schema = registry.op(call.op).schema
    dtypes = {
        k: call.attrs[k] for k, attr in schema.attributes.items() if isinstance(attr, TypeAttr)
    }
    main = main_type_attr(schema)
    return Variant(dtypes.pop(main), dtypes) if main else Variant(fixed_dtype(schema))


def distinctly_named(calls: Iterator[NodeCall]) -> Iterator[NodeCall]:
    """Add a number to the name of a node whose function is called more than once."""
    seen: collections.Counter[str] = collections.Counter()
    for call in calls:
        seen[call.node] += 1
        yield replace(call, node=f"{call.node}#{seen[call.node]}") if seen[call.node] > 1 else call


class NodeExam:
    def __init__(self, subjects: Subjects, call: NodeCall, kernel_name: str, device: str) -> None:
        kernel = kernel_for(subjects.registry, call.op, kernel_name)
        assert kernel is not None
        self.call, self.kernel, self.device = call, kernel, device
        self.subject = subjects.subject(kernel, variant_of(subjects.registry, call), device)

    def run(self) -> None:
        for case in cases(self.subject, self.call):
            with contextlib.suppress(NotApplicable):
                self._run_case(case)

    def _run_case(self, case: Case) -> None:
        self._require_kernel()
        if self.subject.spec.reference:
            try:
                oracle = Oracle(self.subject, case)
                _require_numbers(oracle.expected)
                return self._compare_with_reference(oracle)
            except KitError:  # The reference need not cover every call that TensorFlow takes.
                pass
        self._compare_with_cpu(case)

    def _compare_with_reference(self, oracle: Oracle) -> None:
        """A model adds a tensor's elements up, so an error far below their size is no fault."""
        got = self._run(self.kernel, self.device, oracle.case)
        try:
            check_results(oracle, got)
        except KitError:
            raise
        except Failure:
            if not self._is_right_for_its_scale(got, oracle.expected):
                raise

    def _is_right_for_its_scale(self, got: Observation, expected: Observation) -> bool:
        try:
            compare_all(got, expected, lambda dtype: self.subject.tolerance(dtype)._replace(atol=0))
        except Failure:
            return False
        return True

    def _compare_with_cpu(self, case: Case) -> None:
        if self.kernel.is_native and parse_device(self.device).device_type == "CPU":
            raise NotApplicable("it has no reference to compare TensorFlow's CPU kernel with")
        try:
            expected = self._run(Kernel.native(self.call.op), _CPU, case)
        except tf.errors.OpError:
            raise NotApplicable("it has no reference, and no CPU kernel takes it") from None
        _require_numbers(expected)
        got = self._run(self.kernel, self.device, case)
        compare_all(got, expected, lambda dtype: between_modes(self.subject, dtype))

    def _require_kernel(self) -> None:
        op, kernel, subject = self.call.op, self.kernel, self.subject
        device_type = parse_device(self.device).device_type
        if kernel.is_native:
            is_served = KernelTable(op).has_kernel(op, device_type, subject.all_types)
        else:
            backend = backend_of(device_type, subject.registry.backends()).name
            is_served = backend in kernel.backends and subject.dtype in (
                kernel.dtypes or [subject.dtype]
            )
        if not is_served:
            raise UnsupportedError(f"{op} has no {device_type} kernel for {subject.dtype}")

    def _run(self, kernel: Kernel, device: str, case: Case) -> Observation:
        """A runtime gets the model's constants as arrays, and converts them with the op."""
        schema, inputs = self.subject.schema, {}
        for name, arg in schema.input_args.items():
            tensors = [
                array
                if kernel.is_runtime and label in self.call.constants
                else tf.constant(array.copy())
                for label, array in arg.labelled(case.inputs[name])
            ]
            inputs[name] = tensors if arg.count else tensors[0]
        with tf.device(device):
            outputs = schema.structure(kernel.fn(**inputs, **case.kernel_keywords(schema)))
        pairs = zip(schema.output_args.values(), outputs, strict=True)
        return arrays(dict(item for arg, value in pairs for item in arg.labelled(value)))


def _require_numbers(expected: Observation) -> None:
    """A NaN says that the made-up inputs are none that the model would give this node."""
    for array in expected.values():
        if numbers.is_inexact(array.dtype) and np.isnan(np.ma.filled(array, 0)).any():
            raise NotApplicable("made-up inputs lie outside its domain")
