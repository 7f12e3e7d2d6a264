"""Tensor lists. A list is a handle, so its ops are tested by sequences of calls.

Python's tuples say what each call must give, and where each gradient must arrive.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdock import Array, Loop, Scenario, Step, StepOutput
from opdock.testing import EXACT, FINITE, WIDE
from opdock_standard.family import Family
from opdock_standard.indexing import zeros

family = Family("Lists")

FLOATS = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128")
TURNS = 4


class _Item(NamedTuple):
    value: Array
    gradient: Array
    """A view of the gradient that is expected of the input from which the value came."""


class _List(NamedTuple):
    handle: StepOutput
    items: tuple[_Item, ...]


class Script:
    """Writes steps on lists whose items have one dtype and one shape."""

    def __init__(
        self, rng: np.random.Generator, dtype: str, shape: Sequence[int], has_gradients: bool
    ) -> None:
        self.rng, self.dtype, self.shape = rng, dtype, list(shape)
        self.has_gradients = has_gradients
        self.steps: list[Step] = []

    def from_tensor(self, count: int, element_shape: Any = None) -> _List:
        whole = self._new([count, *self.shape])
        inputs = {"tensor": whole.value, "element_shape": self._element_shape(element_shape)}
        step = self._add("FromTensor", {}, inputs, gradients=self._gradients_of(tensor=whole))
        items = (_Item(whole.value[at, ...], whole.gradient[at, ...]) for at in range(count))
        return _List(step.output("output_handle"), tuple(items))

    def reserve(self, count: int, element_shape: Any = None) -> _List:
        """An item that was never set reads as zeros."""
        inputs = {"element_shape": self._element_shape(element_shape), "num_elements": count}
        step = self._add("Reserve", {"element_dtype": self.dtype}, inputs)
        items = (self._new(self.shape) for _ in range(count))
        blanks = (item._replace(value=zeros(self.shape, item.value)) for item in items)
        return _List(step.output("handle"), tuple(blanks))

    def empty(self, most: int) -> _List:
        inputs = {"element_shape": self._element_shape(), "max_num_elements": most}
        self.steps.append(Step("EmptyTensorList", {"element_dtype": self.dtype}, inputs))
        return _List(self.steps[-1].output("handle"), ())

    def get_item(self, of: _List, at: int) -> StepOutput:
        return self._read("GetItem", of, "item", of.items[at], index=_index(at)).output("item")

    def set_item(self, of: _List, at: int, source: tuple[StepOutput, _Item] | None = None) -> _List:
        """Past the end the list grows. `source` is an earlier output, in place of a new value."""
        given, item = source or self._given()
        grows = {"resize_if_index_out_of_bounds": True} if at >= len(of.items) else {}
        inputs = {"input_handle": of.handle, "index": _index(at), "item": given}
        gradients = {} if source else self._gradients_of(item=item)
        step = self._add("SetItem", grows, inputs, gradients=gradients)
        blank = _Item(zeros(self.shape, item.value), np.zeros_like(item.gradient))
        gap = [blank] * (at - len(of.items))
        items = (*of.items[:at], *gap, item, *of.items[at + 1 :])
        return _List(step.output("output_handle"), items)

    def push_back(self, of: _List) -> _List:
        given, item = self._given()
        inputs = {"input_handle": of.handle, "tensor": given}
        step = self._add("PushBack", {}, inputs, gradients=self._gradients_of(tensor=item))
        return _List(step.output("output_handle"), (*of.items, item))

    def pop_back(self, of: _List) -> _List:
        step = self._read("PopBack", of, "tensor", of.items[-1])
        return _List(step.output("output_handle"), of.items[:-1])

    def stack(self, of: _List, is_counted: bool = False) -> None:
        whole = self._new([len(of.items), *self.shape])
        for at, item in enumerate(of.items):
            whole.value[at, ...] = item.value
        attrs = {"num_elements": len(of.items)} if is_counted else {}
        self._read("Stack", of, "tensor", whole, attrs)
        for at, item in enumerate(of.items):
            item.gradient[...] += whole.gradient[at]

    def length(self, of: _List) -> None:
        expected = {"length": _index(len(of.items))}
        self._add("Length", {}, {"input_handle": of.handle}, expected=expected)

    def refused(self, op: str, of: _List, attrs: Mapping[str, Any], **inputs: Any) -> None:
        if op in ("GetItem", "PopBack", "Stack"):
            attrs = {"element_dtype": self.dtype, **attrs}
            inputs["element_shape"] = self._element_shape()
        self._add(op, attrs, {"input_handle": of.handle, **inputs}, raises=Exception)

    def values(self, shape: Sequence[int]) -> Array:
        if self.has_gradients:
            return FINITE.draw(self.rng, tuple(shape), self.dtype, "ordinary")
        return WIDE.draw(
            self.rng, tuple(shape), self.dtype, "special" if self.rng.integers(2) else "extreme"
        )

    def _read(
        self, op: str, of: _List, output: str, item: _Item, attrs: Any = None, **inputs: Any
    ) -> Step:
        upstream = {}
        if self.has_gradients:  # Halves, whose sums are exact in any dtype.
            upstream[output] = FINITE.draw(self.rng, item.value.shape, self.dtype, "ties")
            item.gradient[...] += upstream[output].astype(item.gradient.dtype)
        attrs = {"element_dtype": self.dtype, **(attrs or {})}
        inputs |= {"input_handle": of.handle, "element_shape": self._element_shape()}
        return self._add(op, attrs, inputs, expected={output: item.value}, upstream=upstream)

    def _new(self, shape: Sequence[int]) -> _Item:
        return _Item(
            self.values(shape), np.zeros(shape, complex if "complex" in self.dtype else float)
        )

    def _given(self) -> tuple[Array, _Item]:
        item = self._new(self.shape)
        return item.value, item

    def _gradients_of(self, **items: _Item) -> dict[str, Array]:
        return {name: item.gradient for name, item in items.items() if self.has_gradients}

    def _element_shape(self, given: Any = None) -> Any:
        if given is not None:
            return given
        return self.shape or np.zeros(0, np.int32)  # An empty Python list has no integer dtype.

    def _add(self, op: str, attrs: Mapping[str, Any], inputs: Any, **rest: Any) -> Step:
        self.steps.append(Step(f"TensorList{op}", attrs, inputs, **rest))
        return self.steps[-1]


def _index(at: int) -> Array:
    return np.array(at, np.int32)


def _call(script: Script, op: str, of: _List) -> _List:
    """One valid call of the op on this list, and the list that then counts."""
    rng, count = script.rng, len(of.items)
    if op in ("FromTensor", "Reserve"):
        sizes = [size if rng.random() < 0.7 else -1 for size in script.shape]
        shape = np.array(sizes, rng.choice(["int32", "int64"])) if rng.random() < 0.8 else -1
        make = script.from_tensor if op == "FromTensor" else script.reserve
        return make(int(rng.choice([0, 1, 3, 6, 33])), shape)
    if op == "SetItem":
        return script.set_item(of, int(rng.integers(count + 2)))
    if op == "PushBack":
        return script.push_back(of)
    if op == "PopBack" and count:
        return script.pop_back(of)
    if op == "GetItem" and count:
        script.get_item(of, int(rng.integers(count)))
    if op == "Stack":
        script.stack(of, is_counted=bool(rng.integers(2)))
    if op == "Length":
        script.length(of)
    return of


def _mistakes(script: Script, op: str) -> None:
    full, wide = script.from_tensor(2), script.values([*script.shape, 2])
    if op == "GetItem":
        for at in (2, -1):
            script.refused(op, full, {}, index=_index(at))
    if op == "SetItem":
        script.refused(op, full, {}, index=_index(2), item=full.items[0].value)
        script.refused(op, full, {}, index=_index(0), item=wide)
    if op == "PushBack":
        script.refused(op, full, {}, tensor=wide)
    if op == "PopBack":
        script.refused(op, script.from_tensor(0), {})
    if op == "Stack":
        script.refused(op, full, {"num_elements": 3})


def calls(
    ops: Sequence[str], rng: np.random.Generator, dtype: str, has_gradients: bool = False
) -> list[Step]:
    """Calls on the latest list or on an older one, which no call may have changed."""
    steps = []
    for rank, last in enumerate([(), (rng.choice([1, 0, 67]),), (5,)]):
        shape = [*rng.integers(1, 4, rank).tolist(), *map(int, last)]
        script = Script(rng, dtype, shape, has_gradients)
        lists = [script.from_tensor(3), script.from_tensor(1)]
        for op in rng.permutation([*ops] * (4 if len(ops) == 1 else 1)):
            source = lists[-1 if rng.random() < 0.6 else rng.integers(len(lists))]
            if (result := _call(script, op, source)) is not source:
                lists.append(result)
        for each in lists:
            script.stack(each)
        if rank == 0 and not has_gradients:
            for op in ops:
                _mistakes(script, op)
        steps += script.steps
    return steps


def scan(
    op: str, rng: np.random.Generator, dtype: str, has_gradients: bool = False
) -> list[Step | Loop]:
    """As a recurrent layer does: each turn reads an item of one list, and sets one of another.

    What converters often lack is left to the op that it tests, so that no other is blamed.
    """
    script = Script(rng, dtype, [2, 3], has_gradients)
    places = rng.permutation(TURNS + 1) if op == "SetItem" else np.arange(TURNS)
    source, target = script.from_tensor(TURNS), script.reserve(len(places))
    before, turns = script.steps, []
    reads = rng.permutation(TURNS)
    reads[1] = reads[0]  # One item is read twice and one never, and no other order is alike.
    for at, to in zip(reads, places[:TURNS], strict=True):
        script.steps = []
        target = script.set_item(target, to, (script.get_item(source, at), source.items[at]))
        turns.append(script.steps)
    script.steps = []
    if op == "Length":
        script.length(target)
    script.stack(target, is_counted=True)
    return [*before, Loop(turns), *script.steps]


def tape(rng: np.random.Generator, dtype: str, has_gradients: bool = False) -> list[Step | Loop]:
    """As the gradient of a loop does: one loop pushes items, and another pops them."""
    script = Script(rng, dtype, [2, 3], has_gradients)
    latest = script.empty(TURNS)
    before, loops = script.steps, []
    for call in (script.push_back, script.pop_back):
        turns = []
        for _ in range(TURNS):
            script.steps = []
            latest = call(latest)
            turns.append(script.steps)
        loops.append(Loop(turns))
    return [*before, *loops]


def _can_be_read(types: Mapping[str, str]) -> bool:
    """Some kernels store any dtype, but none reads a float8 back."""
    return not types.get("element_dtype", "").startswith("float8")


def _scenarios(op: str) -> list[Scenario]:
    """The op with only the two that make and read a list, among all others, and in a loop."""
    loop = tape if op in ("PushBack", "PopBack") else partial(scan, op)
    alone, mixed = partial(calls, [op]), partial(calls, OPS)
    return [
        Scenario("calls", alone, check="values"),
        Scenario("mixed", mixed, check="values", dtypes=["float32", "int32"]),
        Scenario("loop", loop, check="modes", traced=True, dtypes=[*FLOATS, "int32", "int64"]),
        Scenario("of_calls", partial(alone, has_gradients=True), check="gradients", dtypes=FLOATS),
        Scenario(
            "of_mixed", partial(mixed, has_gradients=True), check="gradients", dtypes=["float32"]
        ),
        Scenario(
            "of_loop",
            partial(loop, has_gradients=True),
            check="gradients",
            dtypes=FLOATS,
            traced=True,
        ),
    ]


OPS = ("FromTensor", "Reserve", "GetItem", "SetItem", "Stack", "PushBack", "PopBack", "Length")

for _op in OPS:
    family.add(
        f"TensorList{_op}", None, None, EXACT, scenarios=_scenarios(_op), valid_types=_can_be_read
    )
