"""Turns a request into a case, with the op's sample generator."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock import Array, Example, Invocation, OpSpec, Schema, SchemaError, TypeAttr
from opdock.extend.testing import MAX_GIVEN_ELEMENTS, Request, RunOp, TooLarge, numbers
from opdock.testing import Draw, Sample, Samples, examples, same_shape
from opdock_conformance import junk
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.cases import Case, as_kernels_get_it
from opdock_conformance.sampling.from_declaration import FromDeclaration, default_attrs

MAX_CASE_ELEMENTS = 1_200_000
MIN_ROW = 5
"""The sizes of shifted rows. Normalising two values gives 1 and -1 however they are rounded, so
nothing would tell the kit that rounding their mean is no fault."""

_REDRAWS = 40
_REDRAWS_OF_AN_EMPTY_CASE = 8
"""An op that allows no empty size should not take long to say so."""
_PLAIN_REDRAWS = 3
"""After these, a request's small sizes grow round and its large ones shrink."""
_MAX_SIZE_STEP = 32
_SEED_STEP = 7919


def generator_of(spec: OpSpec) -> Samples:
    """The generator of a spec that does not rely on a declaration."""
    if spec.samples is None:
        return same_shape()
    return spec.samples if callable(spec.samples) else examples(*spec.samples)


@dataclass(frozen=True)
class Sampler:
    """Draws the cases of one op, with one choice of dtypes."""

    schema: Schema
    generator: Samples
    dtype: str
    types: Mapping[str, str]
    """The type attributes that all cases share."""
    is_declared: bool
    run: RunOp | None = None

    @junk.paused()
    def draw(self, request: Request) -> Case:
        """Raises `SchemaError` if the request makes no valid call."""
        draw = self._source(request)
        case = self._case(draw, self.generator(draw))
        limit = MAX_GIVEN_ELEMENTS if draw.is_given else MAX_CASE_ELEMENTS
        if max(draw.elements, sum(array.size for array in case.arrays)) > limit:
            is_example = draw.is_given and not request.is_given  # Another must not take its place.
            error = ValueError if is_example else TooLarge
            raise error(f"{self.schema.name}: a case has over {limit:,} elements")
        if self.is_declared:
            Invocation.of_arrays(self.schema, case.attrs, case.inputs)
        return replace(case, request=replace(request, choices=(*draw.choices,)), is_as_drawn=True)

    def valid_case(self, request: Request) -> Case:
        """The request's case, drawn again while it is refused. Raises the first `SchemaError`."""
        errors = []
        for attempt in range(
            _REDRAWS_OF_AN_EMPTY_CASE if 0 in request.sizes.values() else _REDRAWS
        ):
            try:
                return self.draw(request)
            except SchemaError as error:
                errors.append(error)
                request = replace(request, seed=request.seed + _SEED_STEP)
                if isinstance(error, TooLarge) and request.is_given:
                    request = replace(request, other_sizes=1)
                elif attempt >= _PLAIN_REDRAWS:
                    request = _halved(request) if isinstance(error, TooLarge) else _rounder(request)
        raise errors[0]

    @junk.paused()
    def outline(self, request: Request) -> Draw:
        """What the generator asks for. It runs no kernel, and the sample need not be valid."""
        generator = self.generator
        draw = Draw(self.schema, self.dtype, self.types, request, is_outline=True)
        if isinstance(generator, FromDeclaration):
            generator = replace(generator, spec=replace(generator.spec, prepare=None))
        try:
            self._with_other_attrs(draw, generator(draw))
        except TooLarge:
            draw.elements = MAX_GIVEN_ELEMENTS + 1
        except SchemaError:
            pass
        return draw

    def size_count(self, request: Request) -> int:
        """How often the generator asks for a size."""
        if not isinstance(self.generator, FromDeclaration):
            return len(self.outline(request).sizes)
        self.generator.draw_sizes(draw := self._source(request))
        return len(draw.sizes)

    def example_case(self, example: Example) -> Case | None:
        """The example's own call, which is not validated: it may be a mistake on purpose.

        None if the kernel says that it lacks these attributes.
        """
        given = dict(example.arguments)
        attrs = {name: value for name, value in given.items() if name in self.schema.attributes}
        request = Request(0, attrs=attrs, sizes=example.sizes, distinct_sizes=True, omitted=())
        draw = self._source(request)
        draw.types = {**self.types, **{k: v for k, v in attrs.items() if self._is_type(k)}}
        if isinstance(self.generator, FromDeclaration) and self.schema.input_args.keys() - given:
            defaults = {name: values[0] for name, values in varied_attrs(self.schema).items()}
            if not self.generator.is_served(default_attrs(self.schema) | attrs):
                return None
            drawn = self.valid_case(replace(request, attrs=defaults | attrs))
            given = {**drawn.attrs, **drawn.inputs, **given}
            implied = drawn.with_dtypes(self.schema).items()
            draw.types = {**{k: v for k, v in implied if self._is_type(k)}, **draw.types}
        defaults = {k: a.default for k, a in self.schema.attributes.items() if not a.required}
        case = self._case(draw, {**defaults, **draw.types, **given})
        return replace(
            case, optional_because=example.optional or None, is_elementwise=self.is_elementwise
        )

    @property
    def is_from_declaration(self) -> bool:
        return isinstance(self.generator, FromDeclaration)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return self.outline(Request(0)).is_elementwise

    # Cases like a given one. Each is None where it would be no valid call.

    def redrawn(self, case: Case, turn: int) -> Case | None:
        """With other data."""
        return self.if_valid(replace(case.request, seed=case.request.seed + turn))

    def renewed(self, case: Case) -> Iterator[Case]:
        """With other data in one input at a time, and in those that are made from it."""
        for name in sorted(self.outline(case.request).renewable):
            other = self.if_valid(replace(case.request, renewed=name))
            if other and other.attrs == case.attrs:
                yield other

    def magnified(self, case: Case) -> Case | None:
        """With values large enough to saturate and to be clipped."""
        return self.if_valid(replace(case.request, values="large"))

    def resized(self, case: Case) -> Case | None:
        """With each size one larger."""
        draw = self.outline(case.request)
        choices = [n + (at in draw.size_positions) for at, n in enumerate(draw.choices)]
        return self.if_valid(replace(case.request, choices=tuple(choices)))

    def smaller(self, case: Case) -> Iterator[Case]:
        """Simpler cases, the boldest steps first."""
        for request in _simpler_requests(case.request):
            with suppress(Exception):  # A simpler request need not be a valid one.
                simpler = self.draw(request)
                # An empty tensor or a rare feature makes no case simpler, and has its own faults.
                is_empty = _has_an_empty_input(simpler) and not _has_an_empty_input(case)
                if request.rows and self._shortest(request) < self._shortest(case.request):
                    continue
                if not is_empty and (case.optional_because or not simpler.optional_because):
                    yield simpler

    def _shortest(self, request: Request) -> int:
        return min([MIN_ROW, *self.outline(request).sizes])

    def if_valid(self, request: Request) -> Case | None:
        try:
            return self.draw(request)
        except SchemaError:
            return None

    # From a sample to a case.

    def _source(self, request: Request) -> Draw:
        return Draw(self.schema, self.dtype, self.types, request, self.run)

    def _case(self, draw: Draw, sample: Sample) -> Case:
        schema = self.schema
        if unknown := sample.keys() - {*schema.input_args, *schema.attributes}:
            raise ValueError(f"{schema.name} has no input or attribute {min(unknown)}")
        if missing := schema.input_args.keys() - {*sample, *schema.optional_inputs}:
            raise ValueError(f"the sample of {schema.name} lacks the input {min(missing)}")
        inputs = {
            name: arg.map(functools.partial(self._array, draw, name), sample.get(name))
            for name, arg in schema.input_args.items()
        }
        attrs = {
            name: as_kernels_get_it(value)
            for name, value in {**draw.types, **self._with_other_attrs(draw, sample)}.items()
            if name in schema.attributes and name not in schema.inferred
        }
        is_set = {
            name: value
            for name, value in attrs.items()
            if value != schema.attributes[name].default or self._is_type(name)
        }
        return Case(draw.request, is_set, inputs, draw.optional_because, draw.is_elementwise)

    def _with_other_attrs(self, draw: Draw, sample: Sample) -> Sample:
        """The sample, with a value for each attribute that it leaves out."""
        left_out = {name: values for name, values in self._options.items() if name not in sample}
        return {**sample, **{name: draw.attribute(name, left_out[name]) for name in left_out}}

    @functools.cached_property
    def _options(self) -> dict[str, list[Any]]:
        options = varied_attrs(self.schema, with_types=False)
        for values in options.values():
            if len(values) == 1 and isinstance(values[0], float):
                # Smaller values are valid for rates, epsilons and factors alike.
                values += [values[0] / 2, values[0] / 8]
        return options

    def _is_type(self, name: str) -> bool:
        return isinstance(self.schema.attributes[name], TypeAttr)

    def _array(self, draw: Draw, name: str, value: Any) -> Array:
        """A sample's input in the dtype under test. A variable keeps the dtype that it has."""
        is_variable = self.schema.input_args[name].dtype == "resource"
        if is_variable and isinstance(value, np.ndarray):
            return value
        dtype, given = numbers.numpy_dtype(draw.dtype_of(name)), np.asarray(value)
        if dtype.kind == "O":
            encode = np.frompyfunc(
                lambda text: text.encode() if isinstance(text, str) else text, 1, 1
            )
            return np.asarray(encode(np.asarray(value, object)), object)
        with np.errstate(all="ignore"):
            array = given.astype(dtype, copy=False)
        if given.dtype.kind in "iu" and dtype.kind in "iu" and not np.array_equal(array, given):
            draw.reject(f"{name} does not fit {dtype}")
        return array


def _halved(request: Request) -> Request:
    def half(size: int) -> int:
        return size // 2 + 1 if size > 2 else size

    sizes = {key: half(size) for key, size in request.sizes.items()}
    others = request.other_sizes and half(request.other_sizes)
    return replace(request, sizes=sizes, other_sizes=others, size_step=1)


def _rounder(request: Request) -> Request:
    """For rules such as "a multiple of 8". A size that the check asked for stays."""
    step = min(2 * request.size_step, _MAX_SIZE_STEP)
    others = None if request.other_sizes == 1 else request.other_sizes
    return replace(request, size_step=step, other_sizes=others)


def _simpler_requests(request: Request) -> Iterator[Request]:
    choices = request.choices or ()

    def changed(new: Sequence[int]) -> Request:
        return replace(request, choices=tuple(new))

    for cap in (1, 2):
        yield changed([min(choice, cap) for choice in choices])
    # The largest first, since those are the sizes.
    for at in sorted(range(len(choices)), key=lambda at: -choices[at]):
        value, before, after = choices[at], choices[:at], choices[at + 1 :]
        for smaller in dict.fromkeys((1, 0, value // 8, value // 2, value - 1)):
            if 0 <= smaller < value:
                yield changed([*before, smaller, *after])
        if value and after:  # One axis or element less, so that the later answers stay aligned.
            yield changed([*before, value - 1, *after[1:]])
    yield replace(request, values="ordinary", planted=None, rows="")


def _has_an_empty_input(case: Case) -> bool:
    return any(array.size == 0 for array in case.arrays)
