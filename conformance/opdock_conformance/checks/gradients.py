"""Each output's gradient, compared with finite differences of the float64 reference."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from opdock import Tolerance
from opdock.extend.testing import numbers
from opdock_conformance import _tf_private, execution
from opdock_conformance.checks.check import Check, NotApplicable
from opdock_conformance.compare import Failure, Observation, arg_name, check_shape
from opdock_conformance.differences import GradientCheck
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.subject import Subject

BACKWARD_FACTOR = 4.0
"""A backward pass adds its own rounding to that of the forward pass."""
FLOOR = Tolerance(rtol=1e-6, atol=1e-7)
"""What central differences can tell in float64."""
CEILING = Tolerance(rtol=5e-2, atol=8e-3)
"""Even in bfloat16, a gradient that is 10% off must fail."""
QUICK_LARGE_CASES = 4


def checks(subject: Subject) -> Iterator[Check]:
    outputs = differentiable_outputs(subject)
    for output in outputs:
        yield Check(
            f"gradients.{output}",
            functools.partial(_one_output, output=output),
            subject.sampler.gradients,
            version=2 if numbers.is_complex(subject.dtype) else 1,
            every_dtype=True,
            every_variant=any(map(numbers.is_inexact, subject.types.values())),
        )
    if outputs:
        large = functools.partial(_large_recipes, subject)
        yield Check("gradients.sizes", _all_outputs, large, version=2, may_be_empty=True)
        empty = subject.sampler.empty
        yield Check("gradients.empty", _all_outputs, empty, version=2, may_be_empty=True)


def differentiable_outputs(subject: Subject) -> list[str]:
    """The names of the outputs that must have a gradient."""
    schema = subject.schema
    inputs = [arg for arg in schema.input_args.values() if _is_judged(subject, arg.name)]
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
        values = rng.uniform(-0.8, 1.2, expected.shape)
        if numbers.is_complex(dtype):
            values = values + 1j * rng.uniform(-1.2, 0.8, expected.shape)
        is_defined = np.isfinite(np.ma.filled(expected.astype(complex), np.nan))
        upstream[label] = np.where(is_defined, values, 0).astype(numbers.numpy_dtype(dtype))
    return upstream


def gradient_tolerance(subject: Subject, dtype: str) -> Tolerance:
    """For a gradient of this dtype, or of a coarser one through which it has passed."""
    of_outputs = [arg.dtype for arg in subject.schema.output_args.values()]
    inexact = filter(numbers.is_inexact, [dtype, *subject.all_types.values(), *of_outputs])
    coarsest = max(inexact, key=numbers.epsilon)
    scaled = [BACKWARD_FACTOR * bound for bound in subject.tolerance(coarsest)]
    if subject.declared_tolerance(coarsest) is None:
        scaled = list(map(min, scaled, CEILING))
    return Tolerance(*map(max, scaled, FLOOR))


def _one_output(subject: Subject, case: Case, output: str) -> None:
    """Judge one output's gradient, unless judging all outputs together has cleared it.

    Independent upstream gradients cannot cancel each other's errors, so one backward pass can clear
    every output. It cannot show what a kernel does when only some outputs have a gradient, so each
    output runs alone in the first case, and in the full profile always.
    """
    runs_alone = subject.is_full or len(differentiable_outputs(subject)) == 1
    if runs_alone or _is_first_case(subject, case) or not _pass_together(subject, case):
        _compare(subject, case, [output])


def _all_outputs(subject: Subject, case: Case) -> None:
    _compare(subject, case, differentiable_outputs(subject))


def _is_first_case(subject: Subject, case: Case) -> bool:
    return subject.gets_every_case and case.recipe.seed == subject.sampler.gradients()[0].seed


def _pass_together(subject: Subject, case: Case) -> bool:
    """Whether all outputs pass in one backward pass. The checks of all outputs share the answer."""
    key = ("gradients pass together", repr(case.recipe))
    if key not in subject.memo:
        subject.memo[key] = False
        # If it fails, each output on its own will say whether it is at fault, and why.
        with contextlib.suppress(Exception):
            _all_outputs(subject, case)
            subject.memo[key] = True
    return bool(subject.memo[key])


def _compare(subject: Subject, case: Case, outputs: list[str]) -> None:
    """Send random gradients into these outputs, and judge what reaches each input."""
    oracle, source = Oracle(subject, case), ", ".join(outputs)
    upstream = upstream_for(oracle, outputs)
    if not upstream:
        raise NotApplicable(f"the reference gives no inexact {source}")
    try:
        got = execution.eager(execution.feed(subject, case), upstream)
    except LookupError as error:
        raise Failure(f"{source} has no gradient: {error}") from None
    for label, array in oracle.inputs.items():
        name = execution.gradient_label(label)
        if name in got and _is_judged(subject, arg_name(label)):
            check_shape(name, got[name], array)
            tolerance = gradient_tolerance(subject, numbers.name_of(array.dtype))
            check = GradientCheck(oracle, label, upstream, got[name], tolerance)
            subject.slack_elements += check.run(f"{name} from {source}")


def _has_gradient(subject: Subject) -> bool:
    """An op of stock TensorFlow that no plugin declares needs one only if TensorFlow has one."""
    op = subject.schema.name
    if not subject.is_declared and hasattr(tf.raw_ops, op) and not _tf_private.has_gradient(op):
        return False
    return subject.kernel.has_gradient


def _is_judged(subject: Subject, input_name: str) -> bool:
    return subject.spec.differentiable and input_name not in subject.spec.without_gradient


def _large_recipes(subject: Subject) -> Iterator[Recipe]:
    count = None if subject.is_full else subject.scaled(QUICK_LARGE_CASES)
    yield from itertools.islice(subject.sampler.vector_sizes(), count)
    if subject.is_full or subject.is_generated:
        for recipe in itertools.islice(subject.sampler.long(), None if subject.is_full else 1):
            # Only the ordinary values of a generator avoid poles, where there is no slope.
            yield replace(recipe, flavor="ordinary") if subject.is_generated else recipe
