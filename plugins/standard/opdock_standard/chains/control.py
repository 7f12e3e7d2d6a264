"""Patterns with loops, branches, and sizes that are computed."""

from collections.abc import Callable

import tensorflow as tf

from opdock import Chain
from opdock_standard.chains.formulas import pattern
from opdock_standard.chains.steps import NUMBERS, REDUCTIONS, Tensor, length, number, one_of


def _keeping_shape(c: Chain, x: Tensor) -> Tensor:
    """The body of a loop or a branch. Its ops are those that every runtime has."""
    y = c.pick(tf.add, tf.subtract, tf.multiply)(x, number(x, c.pick(2, -1, 3)))
    return c.pick(y, tf.abs(y), tf.maximum(y, number(x, 1)))


def _counter(c: Chain) -> tuple[Tensor, int, Callable[[Tensor], Tensor]]:
    """The start, the stride and the test of a loop of a few trips, or of none."""
    start, stride = c.pick(0, 0, 1, -1), c.pick(1, 1, 2, 3, -1, -2)
    end = start + c.pick(0, 1, 1, 2, 3, 4) * (1 if stride > 0 else -1)
    strict, loose = (tf.less, tf.less_equal) if stride > 0 else (tf.greater, tf.greater_equal)
    test = c.pick(strict, strict, loose)
    return tf.constant(start), stride, lambda i: test(i, end)


def counted_loop(c: Chain, x: Tensor) -> Tensor:
    """Compilers work out how often it runs, and unroll it."""
    start, stride, goes_on = _counter(c)
    count, y = tf.while_loop(
        lambda i, y: goes_on(i),
        lambda i, y: (i + stride, _keeping_shape(c, y) + c.pick(tf.cast(i, x.dtype), x, 1)),
        (start, x),
    )
    return c.pick(y, y + tf.cast(count, x.dtype))


def bare_loops(c: Chain, x: Tensor) -> Tensor:
    """They only count, so a compiler puts their results in their place."""

    def last_count() -> Tensor:
        start, stride, goes_on = _counter(c)
        return tf.cast(tf.while_loop(goes_on, lambda i: [i + stride], [start])[0], x.dtype)

    return tf.stack([x + last_count() for _ in range(2)])


def loop_on_data(c: Chain, x: Tensor) -> Tensor:
    """Its end depends on the data, and its variables may swap or stay as they are."""
    limit, swaps = number(x, c.pick(1, 5, 40)), c.chance(0.5)
    _, first, second = tf.while_loop(
        lambda i, a, b: (i < 3) & (tf.reduce_max(a) < limit),
        lambda i, a, b: (i + 1, b, _keeping_shape(c, a)) if swaps else (i + 1, a + b, b),
        (tf.constant(0), x, -x + 1),
    )
    return c.pick(first, second, first - second)


def collecting_loop(c: Chain, x: Tensor) -> Tensor:
    trips, grows = c.pick(1, 2, 3), c.chance(0.4)
    size = c.pick(0, 1) if grows else trips
    rows = tf.TensorArray(x.dtype, size, dynamic_size=grows, element_shape=x.shape)
    return tf.while_loop(
        lambda i, y, rows: i < trips,
        lambda i, y, rows: (i + 1, _keeping_shape(c, y), rows.write(i, y)),
        (tf.constant(0), x, rows),
    )[2].stack()


def branch(c: Chain, x: Tensor) -> Tensor:
    on_data = c.pick(tf.reduce_sum, tf.reduce_max)(x) > number(x, c.pick(0, 1))
    test = c.pick(on_data, on_data, tf.size(x) > c.pick(4, 16), tf.constant(1) > c.pick(0, 2))
    return tf.cond(test, lambda: _keeping_shape(c, x), lambda: c.pick(x, _keeping_shape(c, -x)))


def selection(c: Chain, x: Tensor) -> Tensor:
    """As many elements as pass a test, and then an op that needs their true number."""
    flat = tf.reshape(x, [-1])[: c.pick(2, 3, 100)]
    test = c.pick(tf.greater, tf.not_equal, tf.less)(flat, number(x, c.pick(0, 1)))
    y = c.pick(tf.cast(tf.where(test), x.dtype), tf.gather(flat, tf.where(test)[:, 0]))
    return c.pick(
        tf.squeeze(y),
        tf.squeeze(tf.where(test)),
        tf.reduce_sum(y + 1),
        tf.cast(tf.shape(y), x.dtype),
        tf.concat([y, -y], 0),
        y,
    )


def suppression(c: Chain, x: Tensor) -> Tensor:
    """The scores of the boxes that a detector keeps."""
    corners = c.rng.uniform(0, 4, (length(x), 2))
    boxes = tf.constant([[*low, *(low + 2)] for low in corners], tf.float32)
    scores = tf.cast(x, tf.float32)
    kept = tf.image.non_max_suppression(boxes, scores, c.pick(2, 10), 0.5, c.pick(0.3, -9.0))
    return tf.gather(x, kept)


def from_its_shape(c: Chain, x: Tensor) -> Tensor:
    """Sizes that are read from a tensor, which a rewrite may take for fixed or for another's."""
    shape, axis = tf.shape(x), c.axis(x)
    return c.pick(
        tf.reshape(x, [shape[axis], -1]),
        tf.reshape(x, [-1, shape[axis]]),
        tf.reshape(tf.transpose(x), shape),
        x * tf.cast(c.pick(shape[axis], tf.size(x), tf.reduce_prod(shape[1:])), x.dtype),
        x + tf.fill(shape, number(x, c.pick(0, 1, 2))),
        x + tf.cast(tf.range(shape[-1]), x.dtype),
        tf.broadcast_to(one_of(c, x, REDUCTIONS), shape),
        x[: shape[0] - 1 + c.pick(0, 1)],
    )


PATTERNS = [
    *(pattern(each, 2, NUMBERS, (0, 1, 2)) for each in (counted_loop, bare_loops)),
    *(pattern(each, 1, NUMBERS, (1, 2)) for each in (loop_on_data, collecting_loop, branch)),
    pattern(selection, 2, NUMBERS, (1, 2)),
    pattern(suppression, ranks=(1,)),
    pattern(from_its_shape, 2, NUMBERS, (2, 3, 4)),
]
