"""Judges one node of a model on a kernel and a device."""

import types
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from opdock import Array, Kernel, Registry, TypeAttr, UnsupportedError
from opdock.extend.models import NodeCall
from opdock.extend.tensorflow import KernelTable, backend_of, parse_device
from opdock.extend.testing import numbers
from opdock_conformance import execution
from opdock_conformance.assignment import Assignment, Evidence, Progress
from opdock_conformance.checks.check import NotApplicable
from opdock_conformance.checks.values import between_modes
from opdock_conformance.compare import Failure, KitError, Observation, compare_all
from opdock_conformance.expectations import covering
from opdock_conformance.judge import describe
from opdock_conformance.model import store
from opdock_conformance.model.cases import cases
from opdock_conformance.options import Options
from opdock_conformance.oracle import Oracle
from opdock_conformance.results import COMPARED_WITH_CPU, LESS_ACCURATE, Result
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject
from opdock_conformance.variants import Variant, fixed_dtype, main_type_attr
from opdock_conformance.verdict import check_results

_CPU = "/CPU:0"


def kernel_for(registry: Registry, op: str, name: str) -> Kernel | None:
    """Return the op's kernel of this name. A runtime makes one for an op that has none."""
    if name == "native":
        return Kernel.native(op)
    if registered := [kernel for kernel in registry.kernels(op) if kernel.name == name]:
        return registered[0]
    makers = (kernel.for_op for kernel in registry.kernels() if kernel.name == name)
    make = next(filter(None, makers), None)
    return make(op) if make else None


def variant_of(registry: Registry, call: NodeCall) -> Variant:
    schema = registry.op(call.op).schema
    dtypes = {
        k: call.attrs[k] for k, attr in schema.attributes.items() if isinstance(attr, TypeAttr)
    }
    main = main_type_attr(schema)
    return Variant(dtypes.pop(main), dtypes) if main else Variant(fixed_dtype(schema))


def arrays_of(registry: Registry, call: NodeCall) -> dict[str, Array]:
    """Return the call's inputs by label."""
    args = registry.op(call.op).schema.input_args
    return {k: array for name, arg in args.items() for k, array in arg.labelled(call.inputs[name])}


class NodeJudge:
    """`announce` is told of each case before it runs, so that a crash can be attributed to it."""

    def __init__(self, registry: Registry, options: Options, announce: Callable[[Progress], None]):
        self._registry, self._options, self._announce = registry, options, announce

    def judge(self, assignment: Assignment) -> Evidence:
        task, options = assignment.task, self._options
        assert options.model is not None
        call = store.load(options.model, task.nodes[0])
        node = Node(self._registry, options, call, task.kernel, task.device or _CPU)
        if node.kernel.unavailable and (missing := node.kernel.unavailable()):
            return Evidence(Result.of(task, "skipped", missing))

        judged, inapplicable = 0, ""
        for case in node.cases():
            outline = _outline(case)
            self._announce(Progress(None, outline))
            try:
                node.check(case)
            except NotApplicable as reason:
                inapplicable = inapplicable or str(reason)
                continue
            except UnsupportedError as error:
                return Evidence(Result.of(task, "skipped", str(error), unsupported=True), outline)
            except Exception as error:
                message = describe(error)
                if node.note == COMPARED_WITH_CPU:
                    message += f"\n{node.note}"
                entry = covering(assignment.expected, message, call.attrs, case.inputs)
                return Evidence(
                    Result.of(task, "failed", message, cases=judged + 1),
                    outline,
                    error.worst if isinstance(error, Failure) else None,
                    covered_by=assignment.expected.index(entry) if entry else None,
                )
            judged += 1
        if not judged:
            return Evidence(Result.of(task, "skipped", inapplicable))
        tolerance = node.subject.declared_tolerance(task.dtype)
        result = Result.of(task, "passed", node.note, cases=judged, declared_tolerance=tolerance)
        return Evidence(result)


class Node:
    """A node's call, with the kernel and the device under test."""

    def __init__(
        self, registry: Registry, options: Options, call: NodeCall, kernel_name: str, device: str
    ) -> None:
        kernel = kernel_for(registry, call.op, kernel_name)
        assert kernel is not None
        self.call, self.kernel, self.device = call, kernel, device
        self.subject = Subject(registry, kernel, variant_of(registry, call), device, options)
        self.note = ""
        """What a reader should know of a verdict, such as what the node was compared with."""

    def cases(self) -> list[Case]:
        return list(cases(self.subject, self.call))

    def check(self, case: Case) -> None:
        """Raise `Failure` if the kernel is wrong, and `UnsupportedError` if it lacks the call."""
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
        """A model adds a tensor's elements up, so an error far below their size is only noted."""
        got = self._run(self.kernel, self.device, oracle.case)
        try:
            check_results(oracle, got)
        except KitError:
            raise
        except Failure as failure:
            if not self._is_right_for_its_scale(got, oracle.expected):
                raise
            self.note = self.note or f"{LESS_ACCURATE}: {failure}"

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
        self.note = COMPARED_WITH_CPU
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
                if kernel.only_when_named and label in self.call.constants
                else tf.constant(array.copy())
                for label, array in arg.labelled(case.inputs[name])
            ]
            inputs[name] = tensors if arg.count else tensors[0]
        with tf.device(device):
            outputs = schema.structure(kernel.fn(**inputs, **case.kernel_keywords(schema)))
        pairs = zip(schema.output_args.values(), outputs, strict=True)
        return execution.arrays(dict(item for arg, value in pairs for item in arg.labelled(value)))


def _require_numbers(expected: Observation) -> None:
    """A NaN says that the made-up inputs are none that the model would give this node."""
    for array in expected.values():
        if numbers.is_inexact(array.dtype) and np.isnan(np.ma.filled(array, 0)).any():
            raise NotApplicable("made-up inputs lie outside its domain")


def _outline(case: Case) -> Case:
    """Return the case with only the shapes of its inputs, which is all that a report shows."""

    def outline(value: Array | list[Array]) -> object:
        if isinstance(value, list):
            return [outline(array) for array in value]
        return types.SimpleNamespace(shape=value.shape)

    return case.with_inputs({name: outline(value) for name, value in case.inputs.items()})
