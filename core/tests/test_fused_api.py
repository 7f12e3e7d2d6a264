"""`fused.kernel` and the functions that compiled code can call."""

import enum
import logging
import os
import signal
import types
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numba
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit

from opdock import Array, NoKernelError, PluginError, SchemaError, fused
from opdock.fused import _cache, _fingerprint
from opdock.runtime import _tf_private

needs_variables = pytest.mark.skipif(
    bool(fused.unavailable(variables=True)), reason="TensorFlow lacks the symbols for variables"
)


@fused.jit
def activate_row(row, x, results, sums):
    fused.require(x[row, 0] != 7, "row {} of {} starts with {}, 100%", row, x.shape, x[row, 0])
    if x[row, 0] == 8:
        raise ValueError
    if x[row, 0] == 9:
        sums[row] = fused.empty(2**28, 2**28)[row, 0]
    running = fused.splat(0)
    for column in range(0, x.shape[1], fused.LANES):
        value = fused.load(x, row, column)
        fused.store(fused.tanh(value), results, 0, row, column)
        fused.store(fused.sigmoid(value), results, 1, row, column)
        fused.store(fused.where(value >= 1, fused.sqrt(value), -value), results, 2, row, column)
        running += value
    if sums.size:
        sums[row] = fused.total(running)


@fused.kernel
def activate(
    x: Annotated[Array, fused.Input("rows, columns")],
    with_sums: bool,
    results: Annotated[Array, fused.Output("3, rows, columns")],
    sums: Annotated[Array, fused.Output("rows", when="with_sums")],
    threads: Annotated[Array, fused.Output("", "int64")],
):
    threads[0] = fused.threads()
    fused.parallel(activate_row, len(x) if x.size else 0, (x, results, sums))


@fused.kernel
def add_scaled(
    x: Annotated[Array, fused.Input("*shape")],
    first: Annotated[Array, fused.Variable("*shape")],
    second: Annotated[Array, fused.Variable("*shape")],
    scale: float,
):
    for index in range(x.size):
        first[index] += scale * x[index]
        second[index] -= x[index]


@pytest.mark.parametrize("columns", [1, 3, 4, 7, 8, 9, 15, 16, 17, 33])
def test_vectors_stop_at_the_end_of_each_row(columns):
    x = np.random.default_rng(columns).uniform(-3, 3, (5, columns)).astype("float32")
    result = activate(x=x, with_sums=True)
    expected = [np.tanh(x), expit(x), np.where(x >= 1, np.sqrt(abs(x)), -x)]
    np.testing.assert_allclose(result.results, expected, atol=1e-6)
    np.testing.assert_allclose(result.sums, x.sum(1), atol=1e-5)


def test_the_activations_are_accurate_everywhere_and_keep_special_values():
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 5000), np.linspace(0, 90, 200_000)])
    x = np.float32([[0, *sizes, *-sizes, np.inf, -np.inf, np.nan]])
    tanh, sigmoid, _ = activate(x=x, with_sums=False).results.numpy()
    np.testing.assert_allclose(tanh, np.tanh(x.astype(float)), rtol=4e-7)
    np.testing.assert_allclose(sigmoid, expit(x.astype(float)), rtol=4e-7, atol=2e-38)
    np.testing.assert_array_equal(tanh[0, -3:], [1, -1, np.nan])
    np.testing.assert_array_equal(sigmoid[0, -3:], [1, 0, np.nan])
    assert np.nanmax(abs(tanh)) == 1


def test_an_unused_output_is_the_scalar_zero():
    assert activate(x=[[1.0]], with_sums=False).sums.numpy().tolist() == 0


def test_a_traced_node_has_the_static_shapes_that_its_inputs_imply():
    function = tf.function(lambda x: activate(x=x, with_sums=True))
    traced = function.get_concrete_function(tf.TensorSpec([None, 5]))
    assert [t.shape.as_list() for t in traced.structured_outputs] == [[3, None, 5], [None], []]
    assert traced(tf.ones([2, 5])).sums.numpy().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([1.0], tf.errors.InvalidArgumentError, r"x has rank 1, expected .*\(rows, columns\)"),
        ([[0.0]] * 40 + [[7.0]], tf.errors.InvalidArgumentError, r"40 of \(41, 1\) .* 7, 100%"),
        ([[7.0]] * 40, tf.errors.InvalidArgumentError, "starts with 7"),
        ([[8.0]], tf.errors.InternalError, "raised an exception"),
        ([[9.0]], tf.errors.ResourceExhaustedError, "ran out of memory"),
        (np.zeros((2**60, 0), "float32"), tf.errors.InvalidArgumentError, "cannot have the size"),
        ("text", SchemaError, "activate: x is 'text', expected float32"),
    ],
)
def test_errors_reach_the_caller_from_any_thread(x, error, message):
    with pytest.raises(error, match=message):
        activate(x=x, with_sums=True)


def test_many_threads_can_call_at_once():
    def sums(value):
        return activate(x=tf.fill([64, 32], value / 64), with_sums=True).sums.numpy()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(sums, range(200)))
    np.testing.assert_array_equal(results, np.tile(np.arange(200)[:, None] / 2, 64))


def test_the_number_of_threads_follows_tensorflows_settings(monkeypatch):
    def threads():
        return int(activate(x=[[1.0]], with_sums=False).threads)

    threads()  # The settings come after the kernel has been loaded.
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "5")
    assert threads() == 5
    monkeypatch.setattr(_tf_private, "has_runtime_started", lambda: False)  # Then it can be set.
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 3)
    assert threads() == 3


@needs_variables
def test_variables_change_in_place_and_earlier_reads_do_not():
    first, second = tf.Variable(tf.ones([2, 3])), tf.Variable(tf.zeros([2, 3]))
    before = first.read_value()
    update = tf.function(lambda: add_scaled(x=tf.ones([2, 3]), first=first, second=second, scale=2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: update(), range(100)))
    assert [np.unique(each).tolist() for each in (before, first, second)] == [[1], [201], [-100]]


@needs_variables
def test_one_variable_cannot_be_given_twice():
    both = tf.Variable([1.0])
    with pytest.raises(SchemaError, match="first and second are the same variable"):
        add_scaled(x=[1.0], first=both, second=tf.identity(both.handle), scale=1)


@needs_variables
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: tf.Variable(tf.zeros([3, 2])), "second has another shape than first"),
        (lambda: tf.Variable(tf.zeros([2, 3], tf.int8)), "second has another dtype than float32"),
        (lambda: tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2, 3]), "variable"),
    ],
)
def test_a_mistaken_variable_raises_and_nothing_changes(second, message):
    first = tf.Variable(tf.zeros([2, 3]))
    with pytest.raises(tf.errors.OpError, match=message):
        add_scaled(x=tf.ones([2, 3]), first=first, second=second(), scale=1)
    assert not first.numpy().any()


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Array, "x is annotated with"),
        (Annotated[Array, fused.Input("n", "complex64")], "x has dtype 'complex64'"),
        (Annotated[Array, fused.Input("n, *rest")], r"x has shape 'n, \*rest'"),
        (Annotated[Array, fused.Input("n n")], "x has a mistaken size 'n n'"),
        (Annotated[Array, fused.Input("n", when="exit()")], "x has a mistaken size 'exit"),
        (Annotated[Array, fused.Output("n")], "the shape of x uses 'n'"),
    ],
)
def test_a_mistaken_declaration_is_refused_at_once(annotation, message):
    def function(x: annotation): ...

    with pytest.raises(PluginError, match=message):
        fused.kernel(function)


def constant_kernel(value):
    @fused.jit
    def helper():
        return value

    def constant(unused: int, result: Annotated[Array, fused.Output("", "int64")]):
        result[0] = helper()

    return fused.kernel(constant)


def test_the_cache_serves_the_same_code_and_survives_damage(tmp_path, monkeypatch, caplog):
    def value_and_notices(value):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "opdock"):
            result = int(constant_kernel(value)(unused=0).result)
        return result, [record.getMessage().split()[1] for record in caplog.records]

    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    assert value_and_notices(1) == (1, ["compiling"])
    assert value_and_notices(1) == (1, [])
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert _cache.read(stored.name) is None
    assert value_and_notices(2) == (2, ["compiling"])
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(stored / "not a folder"))
    assert value_and_notices(1) == (1, ["compiling", "cannot"])


def test_the_cache_deletes_only_its_least_used_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_cache, "MOST_FILES", 2)
    (tmp_path / "mine.kernel").touch()
    used, unused, new = (_cache.file_name(name, [], []) for name in ("used", "unused", "new"))
    for age, name in ((1, used), (2, unused)):
        _cache.write(name, _cache.MachineCode(name, b""))
        os.utime(tmp_path / name, (age, age))
    assert _cache.read(used)
    _cache.write(new, _cache.MachineCode(new, b""))
    assert {file.name for file in tmp_path.iterdir()} == {"mine.kernel", used, new}


def module_with(value):
    module = types.ModuleType("settings")
    module.FACTOR = value
    return module


def fingerprint_with(used):
    return _fingerprint.Fingerprint(lambda x: np.sum(x) * used.FACTOR)


@pytest.mark.parametrize(
    "make",
    [
        float,
        lambda n: (1, (n,)),
        lambda n: np.array([0] * 2000 + [n] + [0] * 2000),
        lambda n: enum.IntEnum("Setting", {"FACTOR": n}),
        lambda n: enum.Enum("Setting", {"FACTOR": n}).FACTOR,
        lambda n: namedtuple("Pair", "a b", defaults=[n]),
        lambda n: fused.jit(lambda x: x * n),
        lambda n: fused.jit(lambda x=n: x),
        lambda n: module_with(module_with(fused.inline(lambda: n))),
        lambda n: {2: np.sum, 3: np.prod}[n],
    ],
)
def test_the_fingerprint_changes_exactly_when_a_value_does(make):
    first, same, other = (fingerprint_with(make(n)) for n in (2, 2, 3))
    assert first.digest == same.digest != other.digest
    assert not first.unknown


@pytest.mark.parametrize("wrap", [numba.vectorize, numba.njit, lambda plain: plain])
def test_a_helper_that_numba_got_in_another_way_is_not_vouched_for(wrap):
    def twice(x):
        return 2 * x

    assert fingerprint_with(wrap(twice)).unknown == ["twice"]


def test_a_changed_helper_is_compiled_again_and_gets_another_op(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    settings = module_with(1)
    inner = fused.jit(lambda: settings.FACTOR)
    outer = fused.jit(lambda: inner() + 0)

    def traced():
        def constant(unused: int, result: Annotated[Array, fused.Output("", "int64")]):
            result[0] = outer()

        kernel = fused.kernel(constant)
        function = tf.function(lambda: kernel(unused=0).result, autograph=False)
        (op,) = (op.type for op in function.get_concrete_function().graph.get_operations()[1:2])
        return int(function()), op.split("_")[1]

    first, again = traced(), traced()
    settings.FACTOR = 2
    changed = traced()
    assert first == again and (first[0], changed[0]) == (1, 2)
    assert changed[1] != first[1]


def test_ctrl_c_waits_for_the_compilation(tmp_path, monkeypatch):
    def interrupt(record):
        signal.raise_signal(signal.SIGINT)  # As the notice of the compilation is logged.

    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("opdock"), "filters", [interrupt])
    kernel, before = constant_kernel(3), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(unused=0)
        assert len(list(tmp_path.iterdir())) == 1
        assert kernel(unused=0).result == 3
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_kernel_that_prints_a_value_is_refused():
    @fused.kernel
    def shown(x: float):
        print(x)

    with pytest.raises(PluginError, match="shown: it prints a value"):
        shown.load()
    assert not shown.loads()
    assert "does not compile (PluginError: shown: it prints" in shown.unavailable()


def test_a_missing_gradient_names_the_way_to_a_second_order_one():
    x = tf.ones([1, 1])
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = activate(x=x, with_sums=False).results
    with pytest.raises(LookupError, match=r"activate has no gradient.*without_xla"):
        tape.gradient(results, x)


def test_an_unavailable_kernel_says_why(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    with pytest.raises(NoKernelError, match=r"constant: .* unavailable: NUMBA_DISABLE_JIT is set"):
        constant_kernel(1)(unused=0)
