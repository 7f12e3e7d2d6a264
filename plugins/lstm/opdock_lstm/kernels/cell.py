"""One step of the block LSTM and its derivative, shared by all six LSTM ops."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Tensors, tanh


class Values(NamedTuple):
    """What a step computes, the state first."""

    h: Tensor
    cs: Tensor
    i: Tensor
    f: Tensor
    o: Tensor
    ci: Tensor
    co: Tensor

    def as_outputs(self) -> Tensors:
        """In the order in which the ops return them."""
        return self.i, self.cs, self.f, self.o, self.ci, self.co, self.h


@dataclass(frozen=True)
class BlockCell:
    """The weights are (w, b, wci, wcf, wco), and the state is (h, cs)."""

    gate_order: Literal["icfo", "ifco"]
    use_peephole: bool
    forget_bias: float = 0.0
    cell_clip: float = 0.0
    gate_axis: Literal[0, 1] = 0
    """The scan has a column for each sequence, and the ops of a single step have a row."""

    def activate(self, preactivations: Tensor, peepholes: Tensors, cs_prev: Tensor) -> Values:
        """A step from its matrix product on."""
        wci, wcf, wco = peepholes
        blocks = tf.split(preactivations, 4, self.gate_axis)
        z = dict(zip(self.gate_order, blocks, strict=True))
        i = tf.sigmoid(self._with_peephole(z["i"], wci, cs_prev))
        f = tf.sigmoid(self._with_peephole(z["f"] + self.forget_bias, wcf, cs_prev))
        ci = tanh(z["c"])
        cs = i * ci + f * cs_prev
        if self.cell_clip > 0:
            # A select keeps NaN, which minimum and maximum need not do under XLA.
            cs = tf.where(tf.abs(cs) > self.cell_clip, tf.sign(cs) * self.cell_clip, cs)
        o = tf.sigmoid(self._with_peephole(z["o"], wco, cs))
        co = tanh(cs)
        return Values(o * co, cs, i, f, o, ci, co)

    def gate_gradients(
        self, peepholes: Tensors, cs_prev: Tensor, values: Values, grads: Tensors
    ) -> tuple[Tensor, Tensor, Tensors]:
        """The gradients of the gates before their activations, of cs_prev and of the peepholes.

        `grads` are those of h and cs, or of all values. The peepholes' are not yet summed over
        the batch, and are left out where the cell has none.
        """
        wci, wcf, wco = peepholes
        _, cs, i, f, o, ci, co = values
        direct = dict(zip(Values._fields, grads, strict=False))

        def total(name: str, indirect: Tensor) -> Tensor:
            return indirect + direct[name] if name in direct else indirect

        dz = {"o": total("o", direct["h"] * co) * o * (1 - o)}
        d_cs = total("cs", total("co", direct["h"] * o) * (1 - co * co))
        d_cs = self._with_peephole(d_cs, wco, dz["o"])
        if self.cell_clip > 0:
            clamped = tf.abs(i * ci + f * cs_prev) > self.cell_clip
            d_cs = tf.where(clamped, tf.zeros_like(d_cs), d_cs)
        dz["i"] = total("i", d_cs * ci) * i * (1 - i)
        dz["f"] = total("f", d_cs * cs_prev) * f * (1 - f)
        dz["c"] = total("ci", d_cs * i) * (1 - ci * ci)
        d_cs_prev = self._with_peephole(self._with_peephole(d_cs * f, wci, dz["i"]), wcf, dz["f"])
        unsummed = (dz["i"] * cs_prev, dz["f"] * cs_prev, dz["o"] * cs) if self.use_peephole else ()
        return (
            tf.concat([dz[gate] for gate in self.gate_order], self.gate_axis),
            d_cs_prev,
            unsummed,
        )

    def peephole_gradients(self, peepholes: Tensors, unsummed: Tensors) -> Tensors:
        """The sums of what `gate_gradients` gave; zeros where the cell has no peepholes."""
        if not self.use_peephole:
            return tuple(map(tf.zeros_like, peepholes))
        return tuple(tf.reduce_sum(rows, axis=0) for rows in unsummed)

    def arrange(self, weights: Tensors) -> Tensors:
        w, *vectors = weights
        return tf.transpose(w), w[_features(w) :], *(tf.expand_dims(v, 1) for v in vectors)

    def step(self, arranged: Tensors, x: Tensor, state: Tensors) -> Values:
        (w, _, b), (h_prev, cs_prev) = arranged[:3], state
        return self.activate(tf.matmul(w, tf.concat([x, h_prev], 0)) + b, arranged[3:], cs_prev)

    def step_back(
        self, arranged: Tensors, x: Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        h_prev, cs_prev = state
        dz, d_cs_prev, unsummed = self.gate_gradients(arranged[3:], cs_prev, Values(*values), grads)
        return (tf.matmul(arranged[1], dz), d_cs_prev), (dz, tf.concat([x, h_prev], 0), *unsummed)

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, Tensor]:
        w, peepholes = weights[0], weights[2:]
        dz, x_and_h = terms[:2]
        d_w = tf.matmul(x_and_h, dz, transpose_a=True)
        d_x = tf.matmul(dz, w[: _features(w)], transpose_b=True)
        return (d_w, tf.reduce_sum(dz, axis=0), *self.peephole_gradients(peepholes, terms[2:])), d_x

    def _with_peephole(self, base: Tensor, peephole: Tensor, value: Tensor) -> Tensor:
        return base + peephole * value if self.use_peephole else base


def _features(w: Tensor) -> Tensor:
    rows, columns = tf.unstack(tf.shape(w), 2)
    return rows - columns // 4
