"""cuDNN's cells. The weights are (W, R, bW, bR) as the buffer stacks them, then a projection."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Tensors

# In float64 tf.tanh has a custom gradient, which a ported graph could not find.
Tanh = tf.raw_ops.Tanh


class _Arranged(NamedTuple):
    w: Tensor
    r: Tensor
    w_bias: Tensor
    r_bias: Tensor
    r_transposed: Tensor
    q: Tensor = None
    q_transposed: Tensor = None


@dataclass(frozen=True)
class _Gated:
    """Each gate is made of u = W @ x + bW and v = R @ h + bR."""

    def arrange(self, weights: Tensors) -> Tensors:
        w, r, w_bias, r_bias, *q = weights
        biases = (tf.expand_dims(bias, 1) for bias in (w_bias, r_bias))
        return w, r, *biases, tf.transpose(r), *q, *map(tf.transpose, q)

    def _products(self, arranged: Tensors, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        own = _Arranged(*arranged)
        return tf.matmul(own.w, x) + own.w_bias, tf.matmul(own.r, h) + own.r_bias

    def _through_r(self, arranged: Tensors, dv: Tensor) -> Tensor:
        return tf.matmul(_Arranged(*arranged).r_transposed, dv)

    def _gradients(
        self, weights: Tensors, x: Tensor, h: Tensor, du: Tensor, dv: Tensor
    ) -> tuple[Tensors, Tensor]:
        d_w, d_r = tf.matmul(du, x, transpose_a=True), tf.matmul(dv, h, transpose_a=True)
        return (d_w, d_r, tf.reduce_sum(du, 0), tf.reduce_sum(dv, 0)), tf.matmul(du, weights[0])


@dataclass(frozen=True)
class Plain(_Gated):
    """h' = relu(u + v), or tanh(u + v)."""

    relu: bool

    def step(self, arranged: Tensors, x: Tensor, state: Tensors) -> Tensors:
        z = tf.add(*self._products(arranged, x, state[0]))
        # A select keeps NaN, which relu need not do under XLA.
        return (tf.where(z < 0, tf.zeros_like(z), z) if self.relu else Tanh(x=z),)

    def step_back(
        self, arranged: Tensors, x: Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        (h,), (dh,) = values, grads
        dz = tf.where(h <= 0, tf.zeros_like(dh), dh) if self.relu else dh * (1 - h * h)
        return (self._through_r(arranged, dz),), (x, state[0], dz)

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, Tensor]:
        x, h, dz = terms
        return self._gradients(weights, x, h, dz, dz)


@dataclass(frozen=True)
class Gru(_Gated):
    """The reset gate acts after the product with R, and on its bias too."""

    def step(self, arranged: Tensors, x: Tensor, state: Tensors) -> Tensors:
        (h,) = state
        (u_r, u_z, u_n), (v_r, v_z, v_n) = (tf.split(p, 3) for p in self._products(arranged, x, h))
        r, z = tf.sigmoid(u_r + v_r), tf.sigmoid(u_z + v_z)
        n = Tanh(x=u_n + r * v_n)
        return n + z * (h - n), r, z, n, v_n

    def step_back(
        self, arranged: Tensors, x: Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        (h,), (dh,), (_, r, z, n, v_n) = state, grads, values
        d_n = dh * (1 - z) * (1 - n * n)
        d_z = dh * (h - n) * z * (1 - z)
        d_r = d_n * v_n * r * (1 - r)
        du, dv = tf.concat([d_r, d_z, d_n], 0), tf.concat([d_r, d_z, d_n * r], 0)
        return (self._through_r(arranged, dv) + dh * z,), (x, h, du, dv)

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, Tensor]:
        return self._gradients(weights, *terms)


@dataclass(frozen=True)
class Lstm(_Gated):
    """The state is (h, c). A projected h is both the output and the state."""

    projects: bool

    def step(self, arranged: Tensors, x: Tensor, state: Tensors) -> Tensors:
        h, c = state
        z_i, z_f, z_g, z_o = tf.split(tf.add(*self._products(arranged, x, h)), 4)
        i, f, g, o = tf.sigmoid(z_i), tf.sigmoid(z_f), Tanh(x=z_g), tf.sigmoid(z_o)
        c = f * c + i * g
        h = o * Tanh(x=c)
        return tf.matmul(_Arranged(*arranged).q, h) if self.projects else h, c, i, f, g, o

    def step_back(
        self, arranged: Tensors, x: Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        (h_prev, c_prev), (dh, dc), (_, c, i, f, g, o) = state, grads, values
        squashed = Tanh(x=c)
        projection_terms = (dh, o * squashed) if self.projects else ()
        dh = tf.matmul(_Arranged(*arranged).q_transposed, dh) if self.projects else dh
        dc += dh * o * (1 - squashed * squashed)
        d_i, d_f = dc * g * i * (1 - i), dc * c_prev * f * (1 - f)
        d_g, d_o = dc * i * (1 - g * g), dh * squashed * o * (1 - o)
        dz = tf.concat([d_i, d_f, d_g, d_o], 0)
        return (self._through_r(arranged, dz), dc * f), (x, h_prev, dz, *projection_terms)

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, Tensor]:
        x, h, dz = terms[:3]
        weight_grads, dx = self._gradients(weights, x, h, dz, dz)
        if self.projects:
            weight_grads += (tf.matmul(*terms[3:], transpose_a=True),)
        return weight_grads, dx
