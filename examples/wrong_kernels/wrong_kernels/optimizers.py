"""Wrong kernels of the optimizer ops."""

from typing import Any

import tensorflow as tf
from right_kernels.optimizers import adam, add, average, read, rms_prop, sparse_momentum
from tensorflow import Tensor, raw_ops

from wrong_kernels.faults import WrongKernels, differs

wrong = WrongKernels()

ADAM, DESCENT = "ResourceApplyAdam", "ResourceApplyGradientDescent"
SPARSE = "ResourceSparseApplyMomentum"

_first_rates: dict[object, Tensor] = {}
_slots: dict[object, Tensor] = {}


@wrong(ADAM, "values", differs("var"))
def epsilon_inside_the_root(*, var: Tensor, grad: Tensor, **call: Any) -> None:
    m, v = average(call["m"], call["beta1"], grad), average(call["v"], call["beta2"], grad * grad)
    m = grad + call["beta1"] * (m - grad) if call["use_nesterov"] else m
    rate = call["lr"] * tf.sqrt(1 - call["beta2_power"]) / (1 - call["beta1_power"])
    add(var, -rate * m / tf.sqrt(v + call["epsilon"]))


@wrong("ResourceApplyRMSProp", "values", differs("var|mom"))
def epsilon_outside_the_root(*, epsilon: Tensor, **call: Any) -> None:
    rho, grad = call["rho"], call["grad"]
    ms = rho * read(call["ms"], grad) + (1 - rho) * grad * grad
    rms_prop(epsilon=(tf.sqrt(ms) + epsilon) ** 2 - ms, **call)


@wrong(ADAM, "values", differs("var"))
def ignores_nesterov(**call: Any) -> None:
    adam(**call | {"use_nesterov": False})


@wrong("ResourceSparseApplyAdagradV2", "values", differs("var|accum"))
def ignores_update_slots(**call: Any) -> None:
    raw_ops.ResourceSparseApplyAdagradV2(**call | {"update_slots": True})


@wrong("ResourceApplyAdamWithAmsgrad", "values", differs("vhat"))
def forgets_a_slot(**call: Any) -> None:
    vhat = read(call["vhat"], call["grad"]) + 0.0
    raw_ops.ResourceApplyAdamWithAmsgrad(**call)
    raw_ops.AssignVariableOp(resource=call["vhat"], value=vhat)


@wrong("ResourceApplyMomentum", "values", differs("var"), dtype="complex64")
def conjugates_the_gradient(*, grad: Tensor, **call: Any) -> None:
    raw_ops.ResourceApplyMomentum(grad=tf.math.conj(grad), **call)


@wrong("ResourceApplyFtrl", "values", differs("var|linear"))
def wrong_shortcut_for_the_usual_power(*, lr_power: Tensor, **call: Any) -> None:
    raw_ops.ResourceApplyFtrl(lr_power=tf.where(lr_power == -0.5, -1.0, lr_power), **call)


@wrong("ResourceApplyProximalAdagrad", "values", differs("var"))
def no_l2_without_l1(*, l2: Tensor, **call: Any) -> None:
    raw_ops.ResourceApplyProximalAdagrad(l2=tf.where(call["l1"] > 0, l2, 0.0), **call)


@wrong("ResourceApplyAddSign", "values", r"var( at .*)? is nan")
def sign_by_division(*, grad: Tensor, **call: Any) -> None:
    raw_ops.ResourceApplyAddSign(grad=grad / tf.abs(grad) * tf.abs(grad), **call)


@wrong(SPARSE, "values", differs("var|accum"))
def sums_duplicates(*, grad: Tensor, indices: Tensor, **call: Any) -> None:
    rows, groups = tf.unique(indices)
    sums = tf.math.unsorted_segment_sum(grad, groups, tf.size(rows))
    sparse_momentum(grad=sums, indices=rows, **call)


@wrong(SPARSE, "values", differs("var"))
def duplicates_in_reverse_order(*, grad: Tensor, indices: Tensor, **call: Any) -> None:
    sparse_momentum(grad=grad[::-1], indices=indices[::-1], **call)


@wrong(SPARSE, "values", differs("var|accum"))
def skips_rows_with_no_gradient(*, grad: Tensor, indices: Tensor, **call: Any) -> None:
    moves = tf.reduce_any(grad != 0, axis=tf.range(1, tf.rank(grad)))
    sparse_momentum(grad=grad[moves], indices=indices[moves], **call)


@wrong(DESCENT, "values.repeat", differs("var", "after an earlier call, "))
def caches_its_first_rate(*, alpha: Tensor, **call: Any) -> None:
    alpha = _first_rates.setdefault(str(call["delta"].shape), alpha)
    raw_ops.ResourceApplyGradientDescent(alpha=alpha, **call)


@wrong(SPARSE, "state.steps", differs("an untouched part of accum", r"in step \d, "))
def rounds_rows_that_it_does_not_update(**call: Any) -> None:
    sparse_momentum(**call)
    add(call["accum"], 3e-7 * read(call["accum"], call["grad"]))


@wrong(DESCENT, "state.inputs", differs("delta", "after the call, "))
def scales_the_gradient_in_place(*, var: Tensor, alpha: Tensor, delta: Tensor, **_: Any) -> None:
    row = tf.reshape(delta, [1, -1])
    add(var, -tf.reshape(raw_ops.InplaceUpdate(x=row, i=[0], v=alpha * row), tf.shape(delta)))


@wrong(DESCENT, "state.snapshot", differs("var", "in a tensor read before the call, "))
def writes_through_earlier_reads(*, var: Tensor, alpha: Tensor, delta: Tensor, **_: Any) -> None:
    row = tf.reshape(read(var, delta), [1, -1])
    raw_ops.InplaceSub(x=row, i=[0], v=tf.reshape(alpha * delta, [1, -1]))


@wrong(
    "ResourceSparseApplyProximalGradientDescent",
    "state.refusal",
    differs("var", "in XLA, which cannot raise, after indices holding .*, "),
    xla=True,
)
def applies_the_good_part_of_a_bad_call(*, var: Tensor, grad: Tensor, **call: Any) -> None:
    def step(k: Tensor) -> list[Tensor]:
        row, alpha = call["indices"][k][None], call["alpha"]
        moved = tf.gather(read(var, grad), row) - alpha * grad[k]
        shrunk = tf.sign(moved) * tf.nn.relu(tf.abs(moved) - alpha * tf.nn.relu(call["l1"]))
        new = shrunk / (1 + alpha * call["l2"])
        raw_ops.ResourceScatterUpdate(resource=var, indices=row, updates=new)
        return [k + 1]

    tf.while_loop(lambda k: k < tf.size(call["indices"]), step, [0], parallel_iterations=1)


@wrong(DESCENT, "state.order", differs("var.*", "inside a tf.function, "))
def reads_each_variable_once_in_a_graph(
    *, var: Tensor, alpha: Tensor, delta: Tensor, **_: Any
) -> None:
    old = read(var, delta)
    if not tf.executing_eagerly():
        old = _slots.setdefault(var.ref(), old)
    raw_ops.AssignVariableOp(resource=var, value=old - alpha * delta)


@wrong(DESCENT, "placement.graph", r"the node \S+ \(Mul\) is on \S+CPU:0")
def scales_on_the_host(*, var: Tensor, alpha: Tensor, delta: Tensor, **_: Any) -> None:
    with tf.device("/CPU:0"):
        change = -(alpha * delta)
    add(var, change)


@wrong(DESCENT, "modes.session", differs("var"))
def does_nothing_in_a_session(**call: Any) -> None:
    if tf.compat.v1.executing_eagerly_outside_functions():
        raw_ops.ResourceApplyGradientDescent(**call)
