"""The scan with its hand-written gradient: one reverse loop, then one product for each weight."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar, cast

import tensorflow as tf

from opdock.declaration.autograph import unconverted
from opdock.recurrent import _launch
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._groups import Groups
from opdock.recurrent._lengths import Extent, filled_past_the_end, nan_in_bad_rows
from opdock.recurrent._loops import LoopResult
from opdock.recurrent._padding import Padding
from opdock.recurrent._tensors import Gradients, Inputs, Scanned, of_rank, sizes, transpose_steps
from opdock.runtime import _tf_private

S = TypeVar("S")

_FIRST_ORDER_ONLY = (
    "opdock.recurrent has no second-order gradients outside opdock.without_xla(). For forward "
    "mode, open the ForwardAccumulator inside the tf.function that makes the call"
)


def scan_with_gradient(
    cell: Cell, inputs: Inputs, extent: Extent, outputs: int, training: bool
) -> Scanned:
    """Run the scan from its first step to its last, and give the results their gradient."""

    def run(inputs: Inputs, extent: Extent) -> Scanned:
        def with_gradient(*tensors: tf.Tensor) -> tuple[Tensors, Callable[..., object]]:
            watched = tf.nest.pack_sequence_as(inputs, tensors)
            batch = _Batch(cell, watched, extent, outputs, training)
            return batch.results(), _freed_with_the_graph(batch.gradients)

        results = tuple(tf.custom_gradient(with_gradient)(*_flat(inputs)))
        return Scanned(results[:outputs], results[outputs:])

    # Loading a SavedModel rebuilds the bodies of cond and while, but not the functions they call.
    # The gradient refers to its forward pass's tensors, so there it needs a function of its own.
    if getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False):
        function = tf.function(run, autograph=False).get_concrete_function(inputs, extent)
        return cast(Scanned, function(inputs, extent))
    return run(inputs, extent)


class _Batch:
    """A whole batch, which runs as one loop for each group of its rows."""

    def __init__(
        self, cell: Cell, inputs: Inputs, extent: Extent, outputs: int, training: bool
    ) -> None:
        self._outputs = outputs
        self._device = _tf_private.enclosing_device()
        self._groups = groups = Groups(inputs.x, extent)
        xs, states = groups.split(inputs.x, axis=1), groups.split_each(inputs.state, axis=0)
        self._loops = [
            _Loop(cell, Inputs(inputs.weights, x, state), group_extent, outputs, training)
            for x, state, group_extent in zip(xs, states, groups.extents, strict=True)
        ]

    def results(self) -> Tensors:
        """Return the outputs, and then the final state."""
        by_group = [loop.results() for loop in self._loops]
        values = self._groups.join_each([group.values for group in by_group], axis=1)
        final = self._groups.join_each([group.state for group in by_group], axis=0)
        return *values, *final

    def gradients(self, *grads: tf.Tensor) -> list[tf.Tensor]:
        """Return the gradients of the weights, of x and of the state, from those of `results`."""
        # On the forward pass's device, since that decided whether the loops are compiled.
        with tf.device(self._device) if self._device else nullcontext():
            return self._gradients(grads)

    def _gradients(self, grads: Tensors) -> list[tf.Tensor]:
        groups = self._groups
        of_values = groups.split_each(without_zeros(of_rank(3, grads[: self._outputs])), axis=1)
        of_final = groups.split_each(of_rank(2, grads[self._outputs :]), axis=0)
        by_group = [
            loop.gradients(Scanned(values, final))
            for loop, values, final in zip(self._loops, of_values, of_final, strict=True)
        ]
        by_weight = zip(*(group.weights for group in by_group), strict=True)
        return [
            *(tf.add_n(shares) for shares in by_weight),
            groups.join([group.x for group in by_group], axis=1),
            *groups.join_each([group.state for group in by_group], axis=0),
        ]


class _Loop:
    """The forward loop over one group of rows, with what its backward pass needs."""

    def __init__(
        self, cell: Cell, inputs: Inputs, extent: Extent, outputs: int, training: bool
    ) -> None:
        self._cell, self._inputs, self._extent = cell, inputs, extent
        self._outputs, self._training = outputs, training
        # Decided now, since the gradient may be traced later and in another scope.
        self._padding = padding = Padding(inputs.x, _launch.should_compile(inputs.x))
        if training:
            self._trace = self._forward(padding, kept=None)
        else:  # The first value is the trace's own output, so it alone needs nothing kept.
            self._trace = self._forward(padding, kept=outputs if outputs > 1 else 0)

    def results(self) -> Scanned:
        """Return the results without their padding, and with the sizes that are known."""
        x, trace = self._inputs.x, self._trace
        # Transposed outside the loop, so that a graph drops the values that nobody reads.
        others = [transpose_steps(value) for value in trace.values[1 : self._outputs]]
        known = x.shape[:2].concatenate([None])
        values = tuple(map(self._padding.cut_sequence, (trace.output, *others)))
        for value in values:
            value.set_shape(known)
        return Scanned(values, _shaped_like(trace.state, self._inputs.state))

    def gradients(self, upstream: Scanned) -> Gradients:
        padding = Padding(self._inputs.x, self._padding.is_compiled)
        values = (self._trace if self._training else self._forward(padding, kept=None)).values
        return backward_pass(self._cell, self._inputs, values, upstream, self._extent, padding)

    def _forward(self, padding: Padding, kept: int | None) -> LoopResult:
        # Cut off on both sides, so that TensorFlow never derives a gradient of the loop itself.
        inputs = _detached(self._inputs)
        trace = _launch.forward(self._cell, kept, inputs, self._extent, padding)
        return _detached(trace._replace(values=of_rank(3, trace.values)))


def backward_pass(
    cell: Cell, inputs: Inputs, values: Tensors, upstream: Scanned, extent: Extent, padding: Padding
) -> Gradients:
    """Return the gradients of `inputs`. `values` are those of a `LoopResult`."""
    sources = (inputs, values, upstream)
    detached, values, upstream = _detached(sources)
    state_grads, terms = _launch.backward(cell, detached, values, upstream, extent, padding)

    # These products stay outside the compiled loop, so that a graph drops those that nobody reads.
    x = detached.x
    rows = padding.steps * padding.rows
    terms = tuple(tf.reshape(term, [rows, sizes(term)[2]]) for term in terms)
    weight_grads, x_grad = cell.gradients(detached.weights, terms)

    x_grad = filled_past_the_end(tf.reshape(x_grad, tf.shape(x)), extent)
    found = Gradients(weight_grads, x_grad, nan_in_bad_rows(state_grads, extent.filler))
    guarded = _first_order_only(_flat(found), _flat(sources))
    return Gradients(*tf.nest.pack_sequence_as(found, _shaped_like(guarded, _flat(inputs))))


def without_zeros(grads: Tensors) -> tuple[tf.Tensor | None, ...]:
    """Put None for the zeros that autodiff makes for an output that the loss does not use."""
    return tuple(None if _is_zeros(grad) else grad for grad in grads)


def _is_zeros(grad: tf.Tensor) -> bool:
    if not tf.is_symbolic_tensor(grad):
        return False
    if grad.op.type == "Fill":
        return bool(tf.get_static_value(grad.op.inputs[1]) == 0)
    return bool(grad.op.type == "ZerosLike")


def _freed_with_the_graph(gradients: Callable[..., list[tf.Tensor]]) -> Callable[..., object]:
    """Return a function that calls the bound method `gradients`, but keeps no graph alive.

    TensorFlow keeps every traced custom gradient for ever, and this one holds its graph's tensors.
    So the graphs that are being built own the method, and TensorFlow gets a weak reference.
    """
    if tf.executing_eagerly():
        return gradients
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].building_function:
        graphs.append(graphs[-1].outer_graph)
    if tf.compat.v1.executing_eagerly_outside_functions():
        graphs.pop()  # The outermost is then the global default graph, which is never freed.
    for graph in graphs:
        graph.opdock_gradients = (*getattr(graph, "opdock_gradients", ()), gradients)
    reference = weakref.WeakMethod(gradients)

    @unconverted
    def call(*grads: tf.Tensor) -> object:
        method = reference()
        if method is None:
            raise LookupError("this scan's gradient belongs to a graph that no longer exists")
        return method(*grads)

    return call


def _first_order_only(grads: list[tf.Tensor], sources: list[tf.Tensor]) -> list[tf.Tensor]:
    """Make differentiating `grads` raise, where it would give None or half a sum."""
    # To autodiff, each output of an op depends on all of its inputs. An op for each gradient
    # lets a graph still drop those that nobody reads.
    tied = (tf.identity_n([grad, *sources])[0] for grad in grads)
    return [tf.raw_ops.PreventGradient(input=grad, message=_FIRST_ORDER_ONLY) for grad in tied]


def _detached(structure: S) -> S:
    detached = (None if t is None else tf.stop_gradient(t) for t in tf.nest.flatten(structure))
    return cast(S, tf.nest.pack_sequence_as(structure, list(detached)))


def _flat(structure: object) -> list[tf.Tensor]:
    return [tensor for tensor in tf.nest.flatten(structure) if tensor is not None]


def _shaped_like(tensors: Sequence[tf.Tensor], models: Sequence[tf.Tensor]) -> Tensors:
    for tensor, model in zip(tensors, models, strict=True):
        tensor.set_shape(model.shape)
    return tuple(tensors)
