"""`Draw`: the source of a sample's sizes, choices and values."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from opdock.contracts.judging import Array
from opdock.declaration.schema import Schema
from opdock.errors import SchemaError
from opdock.testing.domains import ANY, Domain, Values
from opdock.testing.numbers import is_inexact, numpy_dtype
from opdock.testing.rows import with_changed_rows

T = TypeVar("T")

Sample: TypeAlias = dict[str, Any]
"""The arguments of one call, inputs and attributes together, by name.

An input may be a Python value, which gets the input's dtype. A variable is given as the array that
it holds. The kit draws any bool, enumerated or float attribute that is left out.
"""
Samples: TypeAlias = Callable[["Draw"], Sample]
"""A sample generator."""
RunOp: TypeAlias = Callable[[str, Mapping[str, Any], Mapping[str, Any]], Any]
"""From an op's name, attributes and inputs, its outputs as arrays."""

_VALUES_OF_AN_OUTLINE = 1021
"""While the kit only plans its cases, a large array repeats this many."""
MAX_RANK = 6
MAX_ELEMENTS = 2**21
"""In one input, or in the result of a broadcast. A sample that asks for more is drawn again."""
MAX_GIVEN_ELEMENTS = 2**26
"""In all tensors of an example or of a size that the user gives: four weights of 4,096 by 4,096."""


@dataclass(frozen=True)
class Request:
    """The case that the kit asks a generator for. The same request gives the same sample."""

    seed: int
    _: KW_ONLY
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """By name, the answer to a call of `Draw.attribute`."""
    sizes: Mapping[Any, int] = field(default_factory=dict)
    """By its number or its name, the answer to a call of `Draw.size`."""
    other_sizes: int | None = None
    """Roughly the answer to every other call. None gives small sizes."""
    distinct_sizes: bool = False
    """Small sizes are above 1, so that no two axes can be mistaken for each other."""
    size_step: int = 1
    """Small sizes are multiplied by a power of 2 up to this, for rules like "a multiple of 8"."""
    max_rank: int = MAX_RANK
    values: Values = "ordinary"
    targets: Sequence[str] = ()
    """The inputs that get `values`, while the others are ordinary. Empty is all."""
    planted: float | None = None
    """The one special value that each target gets, in one element."""
    rows: str = ""
    """How the targets' rows change, as a key of `ROW_CHANGES`."""
    are_targets_alike: bool = False
    """Targets of one shape, dtype and domain get the same values."""
    renewed: str = ""
    """An input that gets other values than the seed gives it."""
    filled: Mapping[str, float] = field(default_factory=dict)
    """Inputs that hold one value throughout."""
    at_limits: bool = False
    """Indices and bounds go to the limits of their dtypes, as they do with extreme values."""
    omitted: Sequence[str] | None = None
    """The optional inputs that are left out. None leaves that to chance."""
    is_given: bool = False
    """The user asked for its sizes, so it may be large, and must not be left out."""
    choices: Sequence[int] | None = None
    """The answers of an earlier `Draw`, perhaps made smaller, in place of random ones."""


class TooLarge(SchemaError):
    """A sample has more elements than a case may have."""


class Window(NamedTuple):
    """One spatial axis of a convolution or a pooling."""

    input: int
    size: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    """Before and after the input."""
    output: int


class Draw:
    """What a sample generator asks for sizes, choices and values.

    The kit decides which sizes are empty or large and which values are special, so one generator
    serves every check. Every answer is recorded, and a failure shrinks by replaying smaller
    answers: an integer shrinks towards its lower end, and a choice towards its first option.
    """

    def __init__(
        self,
        schema: Schema,
        dtype: str,
        types: Mapping[str, str],
        request: Request,
        run: RunOp | None = None,
        is_outline: bool = False,
    ) -> None:
        self.schema, self._run, self._is_outline = schema, run, is_outline
        self.dtype = dtype
        """The dtype under test: that of `T`, or of the op's main type attribute."""
        self.types = types
        """The value of every type attribute."""
        self.rng = np.random.default_rng(request.seed)
        """For values that need not shrink."""
        self.request = request
        # What the generator has asked for so far, from which the kit plans further cases.
        self.choices: list[int] = []
        self.sizes: list[int] = []
        self.size_positions: list[int] = []
        self.attribute_options: dict[str, Sequence[Any]] = {}
        self.domains: dict[str, Domain] = {}
        self.with_rows: list[str] = []
        self.renewable: set[str] = set()
        self.elements = 0
        self.optional_because: str | None = None
        self.is_elementwise = False
        self.has_limits = False
        self.is_given = request.is_given
        self._alike: dict[object, Array] = {}
        # Two streams, and one number for each answer, so that a large size changes no other choice.
        self._random = random.Random(request.seed)
        self._random_sizes = random.Random(f"sizes {request.seed}")

    @property
    def inputs(self) -> list[str]:
        """The names of the op's inputs, in order."""
        return list(self.schema.input_args)

    @property
    def values(self) -> Values:
        """The kind of values that this case asks for."""
        return self.request.values

    # Choices.

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included. The ends come more often."""
        if high < low:
            self.reject(f"no integer lies from {low} to {high}")
        share = self._random.random()
        if high - low > 8:
            share = 1.25 * share - 0.125
        return self._answer(
            min(max(low + math.floor(share * (high - low + 1)), low), high), low, high
        )

    def choice(self, options: Sequence[T]) -> T:
        """One of the options, of which the first should be the simplest."""
        return options[self._answer(int(self._random.random() * len(options)), 0, len(options) - 1)]

    def in_turn(self, options: Sequence[T]) -> T:
        """As `choice`, but a check's successive cases go through all of the options."""
        return options[self._answer(self.request.seed % len(options), 0, len(options) - 1)]

    def attribute(self, name: str, options: Sequence[T]) -> T:
        """As `choice`, but the kit tries each option of this attribute, and pairs with others."""
        self.attribute_options[name] = options
        wanted: T = self.request.attrs.get(name, options[int(self._random.random() * len(options))])
        if wanted not in options:
            return wanted
        return options[self._answer(options.index(wanted), 0, len(options) - 1)]

    def boolean(self, chance: float = 0.5) -> bool:
        return bool(self._answer(int(self._random.random() < chance), 0, 1))

    def gives(self, name: str) -> bool:
        """Whether the sample has this input. The kit tries an optional one both ways."""
        request = self.request
        if not self.schema.input_args[name].optional:
            return True
        if request.omitted is not None:
            return name not in request.omitted
        return self.boolean(0.7) or name in request.targets

    def permutation(self, count: int) -> list[int]:
        """The numbers below `count` in any order. It shrinks to the identity."""
        remaining = list(range(count))
        return [remaining.pop(self.integer(0, len(remaining) - 1)) for _ in range(count)]

    # Sizes and shapes.

    def size(self, smallest: int = 0, largest: int = MAX_ELEMENTS, name: str = "") -> int:
        """The length of an axis: small in most cases, and 0 or large when a check asks for it."""
        request = self.request
        if name in request.sizes:
            size, largest = request.sizes[name], max(largest, request.sizes[name])
        elif len(self.sizes) in request.sizes:
            size = request.sizes[len(self.sizes)]
        elif request.other_sizes is not None:
            size = request.other_sizes + self._random_sizes.randrange(3)
        else:
            size = self._small_size()
            if request.size_step > 1:
                size <<= self._random_sizes.randrange(request.size_step.bit_length())
        self.size_positions.append(len(self.choices))
        self.sizes.append(self._answer(min(max(size, smallest), largest), smallest, largest))
        return self.sizes[-1]

    def rank(self, smallest: int = 0, largest: int = MAX_RANK) -> int:
        """A number of axes. Ranks 1 to 4 come more often."""
        ranks = range(smallest, max(smallest, min(largest, self.request.max_rank)) + 1)
        weights = [2 if 1 <= rank <= 4 else 1 for rank in ranks]
        return self._answer(self._random.choices(ranks, weights)[0], smallest, largest)

    def shape(self, min_rank: int = 0, max_rank: int = MAX_RANK, smallest: int = 0) -> list[int]:
        """A shape whose sizes are at least `smallest`."""
        return [self.size(smallest) for _ in range(self.rank(min_rank, max_rank))]

    def broadcast_shapes(self, count: int, max_rank: int = 5) -> list[list[int]]:
        """Shapes that broadcast together. TensorFlow's kernels broadcast over at most 5 axes."""
        full = self.shape(max_rank=max_rank)
        shapes = [list(full) for _ in range(count)]
        for shape in shapes:
            if self.boolean(0.45):
                shape[:] = [1 if self.boolean(0.3) else size for size in shape]
                del shape[: self.integer(0, len(shape))]
        # Small inputs can have a huge result, even one whose size numpy cannot count.
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        self.reserve([max(sizes) if all(sizes) else 0 for sizes in axes])
        return shapes

    def axis(self, rank: int, negative: bool = True) -> int:
        """One axis, perhaps counted from the end."""
        axis = self.integer(0, rank - 1)
        return axis - rank if negative and self.boolean() else axis

    def axes(self, rank: int, negative: bool = True, repeats: bool = False) -> list[int]:
        """Any number of axes, in any order. With `repeats`, one may come twice."""
        count = self.integer(min(rank, 1), rank) if self.boolean(0.85) else 0
        axes = self.permutation(rank)[:count]
        if repeats and axes and self.boolean(0.2):
            axes.append(axes[0])
        return [axis - rank if negative and self.boolean() else axis for axis in axes]

    def at_limits(self, chance: float) -> bool:
        """Whether to draw extreme indices: by this chance, and mostly where the kit asks for it."""
        self.has_limits = True
        return self.boolean(0.85 if self.request.at_limits or self.values == "extreme" else chance)

    def or_limit(self, name: str, value: int) -> int:
        """The value, or now and then the limit of this integer input's dtype that has its sign.

        It is for a bound, a shift or a count, of which any value has a documented result.
        """
        limits = np.iinfo(self.dtype_of(name))
        return int(limits.min if value < 0 else limits.max) if self.at_limits(0.2) else value

    def slice(self, length: int, name: str = "") -> slice:
        """A Python slice of an axis, with any step, and bounds that may be open or past the end.

        With the name of the input that holds them, they reach the limits of its dtype.
        """
        step = self.choice([1, 1, 2, 3, -1, -2])
        first = self.integer(0, length // 2)
        last = length - self.integer(0, (length + 1) // 2)
        bounds = (first, last) if step > 0 else (last - 1, first - 1)

        def spelled(bound: int) -> int | None:
            beyond = length + 2 if bound >= length / 2 else -length - 2
            beyond = self.or_limit(name, beyond) if name else beyond
            ways = [bound, bound, bound - length, None, beyond]
            return self.choice([*ways, *[beyond] * 3] if name and self.at_limits(0) else ways)

        start, stop = map(spelled, bounds)
        if name and abs(step) > 1 and self.boolean(0.3):
            step = self.or_limit(name, step)
        return slice(start, stop, step)

    def window(self, padding: str, dilates: bool = False, strides: bool = True) -> Window:
        """An axis with a sliding window, for the padding `VALID`, `SAME` or `EXPLICIT`.

        With `SAME`, the window may be larger than the input.
        """
        size = self.choice([1, 2, 3, 3, 4, 7])
        stride = self.choice([1, 1, 2, 3]) if strides else 1
        dilation = self.choice([1, 2, 3]) if dilates else 1
        reach = (size - 1) * dilation + 1
        if padding == "SAME":
            length = self.size(1)
            output = math.ceil(length / stride)
            total = max((output - 1) * stride + reach - length, 0)
            return Window(length, size, stride, dilation, (total // 2, total - total // 2), output)
        before = after = 0
        if padding == "EXPLICIT":
            before, after = self.integer(0, size - 1), self.integer(0, size - 1)
        length = max(reach - before - after, 1) - 1 + self.size(1)
        output = (length + before + after - reach) // stride + 1
        return Window(length, size, stride, dilation, (before, after), output)

    # Values.

    def dtype_of(self, name: str) -> str:
        """The dtype of an input. A variable's is the dtype under test."""
        dtype = self.schema.input_args[name].dtype
        return self.dtype if dtype == "resource" else self.types.get(dtype, dtype)

    def array(self, name: str, shape: Sequence[int], domain: Domain = ANY) -> Array:
        """Values for the input of this name."""
        request, dtype, shape = self.request, self.dtype_of(name), self.reserve(shape)
        self.domains[name] = domain
        if shape and name not in self.with_rows:
            self.with_rows.append(name)
        if name in request.filled:
            return np.full(shape, request.filled[name], numpy_dtype(dtype))
        if self._is_outline and math.prod(shape) > _VALUES_OF_AN_OUTLINE:
            few = domain.draw(self.rng, (_VALUES_OF_AN_OUTLINE,), dtype, "ordinary")
            return self.values_of(name, lambda rng: np.resize(few, shape))
        if request.targets and name not in request.targets:
            return domain.draw(self.rng, shape, dtype, "ordinary")
        values = self.values if request.planted is None else "ordinary"
        array = self.values_of(name, lambda rng: domain.draw(rng, shape, dtype, values))
        if request.rows:
            return with_changed_rows(array, request.rows, domain, self.rng)
        if request.are_targets_alike:
            return self._alike.setdefault((shape, dtype, domain), array).copy()
        can_plant = request.planted is not None and domain.holds(request.planted)
        if can_plant and array.size and is_inexact(dtype):
            array.flat[self.rng.integers(array.size)] = request.planted
        return array

    def values_of(self, name: str, make: Callable[[np.random.Generator], Array]) -> Array:
        """An input's values from a function, so that the kit can change this input alone."""
        self.renewable.add(name)
        array = make(self.rng)  # Also for a renewed input, so that later ones stay as they are.
        if name == self.request.renewed:
            return make(np.random.default_rng([self.request.seed, self.elements]))
        return array

    def indices(self, name: str, shape: Sequence[int], bound: int, unique: bool = False) -> Array:
        """Values from 0 to `bound` - 1 for this input. They repeat, unless they are `unique`."""
        count, dtype = math.prod(self.reserve(shape)), numpy_dtype(self.dtype_of(name))
        bound = min(bound, np.iinfo(dtype).max)
        if count and bound < (count if unique else 1):
            self.reject(f"{name} cannot hold {count} indices below {bound}")

        def make(rng: np.random.Generator) -> Array:
            if unique:
                return rng.permutation(bound)[:count]
            drawn = rng.integers(max(bound, 1), size=count)
            if count > 1 and rng.random() < 0.6:
                drawn[rng.integers(count, size=2)] = rng.choice([0, bound - 1, drawn[0]])
            return drawn

        return self.values_of(name, make).astype(dtype).reshape(shape)

    def with_strays(self, indices: Array, bound: Any, above: bool = True) -> Array:
        """The indices, with some below 0 or from `bound` on, as far as their dtype's limits.

        Some are valid in their low bits, which shows a kernel that narrows them.
        """
        self.has_limits = True
        limits, valid = np.iinfo(indices.dtype), indices.astype(object)
        wraps = [2**bits for bits in (8, 16, 32) if bits < limits.bits]
        kinds: list[Any] = []
        if limits.min < 0:
            kinds += [-1, -1 - valid, limits.min, *(valid - wrap for wrap in wraps)]
        if above:
            kinds += [bound, limits.max, *(valid + wrap for wrap in wraps)]
        strays, picks = valid, self.rng.integers(3 * len(kinds) or 1, size=indices.shape)
        if kinds and indices.size:
            picks.flat[self.rng.integers(indices.size)] = self.rng.integers(len(kinds))
        for number, kind in enumerate(kinds):
            strays = np.where(picks == number, np.asarray(kind, object), strays)
        return np.asarray(np.clip(strays, limits.min, limits.max), indices.dtype)

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        """Another op's outputs as arrays, from its kernel of the same name on the same device.

        It is None if that kernel refuses the call, and while the kit only plans its cases.
        """
        return self._run(op, attrs, inputs) if self._run else None

    # What the kit should know of a sample.

    def elementwise(self) -> None:
        """Say that each output element depends only on the input elements at its position.

        A failure then names those inputs' values, and shrinks to that one element.
        """
        self.is_elementwise = True

    def optional(self, reason: str) -> None:
        """Let a kernel refuse this sample, which is then skipped. An answer is still judged."""
        self.optional_because = reason

    def reject(self, reason: str) -> NoReturn:
        """Give up on this sample. The kit draws another, and fails if too few are valid."""
        raise SchemaError(f"{self.schema.name}: {reason}")

    def reserve(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Count such a tensor towards the sample's size, and give up if it is too large."""
        if min(shape, default=0) < 0:
            self.reject(f"a tensor would have the shape {tuple(shape)}")
        limit = MAX_GIVEN_ELEMENTS if self.is_given else MAX_ELEMENTS
        if math.prod(shape) > limit:
            raise TooLarge(f"{self.schema.name}: {tuple(shape)} has over {limit:,} elements")
        self.elements += math.prod(shape)
        return tuple(shape)

    def _answer(self, drawn: int, low: int, high: int) -> int:
        """Record `drawn`, or the replayed answer in its place."""
        replayed, position = self.request.choices, len(self.choices)
        if replayed is not None:
            drawn = min(low + replayed[position], high) if position < len(replayed) else low
        self.choices.append(drawn - low)
        return drawn

    def _small_size(self) -> int:
        """Unlike the last few, so that axes cannot be mistaken for each other."""
        if self.request.distinct_sizes and math.prod(self.sizes[-5:]) <= 1000:
            unused = [n for n in range(2, 9) if n not in self.sizes[-5:]]
            return self._random_sizes.choice(unused[: max(4 - len(self.sizes), 1)])
        if self._random_sizes.random() < 0.12:
            return 1
        if math.prod(self.sizes[-5:]) > 200:
            return self._random_sizes.randint(1, 3)
        return self._random_sizes.choice([n for n in range(2, 8) if n not in self.sizes[-3:]])
