"""Each output's gradient, compared with finite differences of the float64 reference."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from opdock import Array, Tolerance
from opdock.extend.testing import numbers
from opdock_conformance import _tf_private, junk
from opdock_conformance.execution.feed import NoGradient, eager, feed_of, observed_with_gradients
from opdock_conformance.oracle.arrays import Observation, arg_name, check_shape, gradient_label
from opdock_conformance.oracle.failures import Failure, NotApplicable, raise_first
from opdock_conformance.oracle.gradients import TrueGradient
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject, shared

BACKWARD_FACTOR = 4.0
"""A backward pass adds its own rounding to that of the forward pass."""
FLOOR = Tolerance(rtol=1e-6, atol=1e-7)
"""What central differences can tell in float64."""
CEILING = Tolerance(rtol=5e-2, atol=8e-3)
"""Even in bfloat16, a gradient that is 10% off must fail."""
QUICK_WRONG_INPUTS = 2
"""In a case that has failed, how many inputs are searched for a wrong value, which is slow."""


def differentiable_outputs(subject: Subject) -> list[str]:
    """The names of the outputs that must have a gradient."""
    schema = subject.schema
    inputs = [arg for arg in schema.input_args.values() if is_judged(subject, arg.name)]
    if not _has_gradient(subject) or not any(map(subject.is_inexact, inputs)):
        return []
    dtypes = [dtype for arg in inputs for dtype in subject.dtypes_of(arg)]
    if any(dtype.startswith("float8") for dtype in [*dtypes, *subject.types.values()]):
        return []  # TensorFlow's tape does not differentiate these.
    return [
        name
        for name, arg in schema.output_args.items()
        if subject.is_inexact(arg) and not arg.resource and not (arg.opaque and not arg.opaque.when)
        if name not in subject.spec.without_gradient
    ]


def upstream_for(oracle: Oracle, outputs: Sequence[str] | None = None) -> Observation:
    """A random gradient for these outputs, by default all. It is 0 where they are undefined."""
    subject, rng = oracle.subject, oracle.case.rng(1)
    outputs = differentiable_outputs(subject) if outputs is None else outputs
    upstream = {}
    for label, expected in oracle.expected.items():
        if arg_name(label) not in outputs:
            continue
        dtype_attr = subject.schema.output_args[arg_name(label)].dtype
        dtype = oracle.attrs.get(dtype_attr, dtype_attr)
        if not numbers.is_inexact(dtype):
            continue
        values = random_like(rng, np.empty(expected.shape, numbers.numpy_dtype(dtype)))
        values[np.ma.getmaskarray(expected) | ~np.isfinite(np.ma.getdata(expected))] = 0
        upstream[label] = values
    return upstream


def random_like(rng: np.random.Generator, array: Array) -> Array:
    values = rng.uniform(-0.8, 1.2, array.shape)
    if numbers.is_complex(array.dtype):
        values = values + 1j * rng.uniform(-1.2, 0.8, array.shape)
    return np.asarray(values).astype(array.dtype)


def gradient_tolerance(subject: Subject, dtype: str) -> Tolerance:
    """For a gradient of this dtype, or of a coarser one through which it has passed."""
    of_outputs = [arg.dtype for arg in subject.schema.output_args.values()]
    inexact = filter(numbers.is_inexact, [dtype, *subject.all_types.values(), *of_outputs])
    coarsest = max(inexact, key=numbers.epsilon)
    scaled = [BACKWARD_FACTOR * bound for bound in subject.tolerance(coarsest)]
    if subject.close(coarsest).tolerance is None:
        scaled = list(map(min, scaled, CEILING))
    return Tolerance(*map(max, scaled, FLOOR))


def of_one_output(subject: Subject, case: Case, output: str) -> None:
    """Test one output's gradient, unless testing all outputs together has cleared it.

    Independent upstream gradients cannot cancel each other's errors, so one backward pass can clear
    every output. It cannot show what a kernel does when only some outputs have a gradient, so each
    output runs alone in the first case, and in the full profile always.
    """
    is_first = subject.budget.is_thorough and case.request.seed == subject.requests.first_gradient
    runs_alone = is_first or subject.budget.is_ample or len(differentiable_outputs(subject)) == 1
    if runs_alone or not case.is_as_drawn or error_of_all_outputs(subject, case):
        _compare(subject, case, [output])


def of_all_outputs(subject: Subject, case: Case) -> None:
    _compare(subject, case, differentiable_outputs(subject))


def finite_far_from_ordinary(subject: Subject, case: Case) -> None:
    """Only that is asked there, since a saturated function leaves its slopes no right digit."""
    oracle = Oracle(subject, case)
    got, upstream = observed_with_gradients(feed_of(subject, case), upstream_for(oracle))
    if not upstream or not oracle.fits_dtypes_of(got):
        raise NotApplicable("it has no gradient, or the results are not finite")
    if any(_is_not_finite_where_masked(got[label], oracle.expected[label]) for label in upstream):
        raise NotApplicable("an unspecified result is not finite, and 0 times that is NaN")
    check_gradients(oracle, upstream, got, only_not_finite=True)


def _is_not_finite_where_masked(got: Array, expected: Array) -> bool:
    if got.shape != expected.shape:  # Other checks report that.
        return False
    return not np.isfinite(numbers.widen(got[np.ma.getmaskarray(expected)])).all()


@shared
def error_of_all_outputs(subject: Subject, case: Case) -> Exception | None:
    """If there is one, each output on its own will say whether it is at fault."""
    try:
        of_all_outputs(subject, case)
    except Exception as error:
        return error
    return None


def _compare(subject: Subject, case: Case, outputs: list[str]) -> None:
    """Send random gradients into these outputs, and compare what reaches each input."""
    oracle, source = Oracle(subject, case), ", ".join(outputs)
    upstream = upstream_for(oracle, outputs)
    if not upstream:
        raise NotApplicable(f"the reference gives no inexact {source}")
    try:
        got = eager(feed_of(subject, case), upstream)
    except NoGradient as error:
        raise error.reworded(f"{source} has no gradient: {{}}") from None
    check_gradients(oracle, upstream, got)


@junk.paused()
def check_gradients(
    oracle: Oracle, upstream: Observation, got: Observation, only_not_finite: bool = False
) -> None:
    raise_first(_wrong_gradients(oracle, upstream, got, only_not_finite))


def _wrong_gradients(
    oracle: Oracle, upstream: Observation, got: Observation, only_not_finite: bool
) -> Iterator[Failure]:
    subject, source = oracle.subject, ", ".join(dict.fromkeys(map(arg_name, upstream)))
    labels = [
        label
        for label in oracle.inputs
        if gradient_label(label) in got and is_judged(subject, arg_name(label))
    ]
    wrong_inputs = 0
    while labels:
        label = labels.pop(0)
        name, array = gradient_label(label), oracle.inputs[label]
        check_shape(name, got, array)
        tolerance = gradient_tolerance(subject, numbers.name_of(array.dtype))
        true = TrueGradient(oracle, label, upstream, got[name], tolerance)
        has_enough = wrong_inputs >= QUICK_WRONG_INPUTS and not subject.is_full
        failures = true.failures(f"{name} from {source}", only_not_finite or has_enough)
        if first := next(failures, None):
            yield first
            yield from failures
            wrong_inputs += 1
            oracle.case.rng(5).shuffle(labels)  # So that each case searches other inputs.


def _has_gradient(subject: Subject) -> bool:
    """An op of stock TensorFlow that no plugin declares needs one only if TensorFlow has one."""
    op = subject.schema.name
    if not subject.is_declared and hasattr(tf.raw_ops, op) and not _tf_private.has_gradient(op):
        return False
    return subject.kernel.has_gradient


def is_judged(subject: Subject, input_name: str) -> bool:
    return subject.spec.differentiable and input_name not in subject.spec.without_gradient
