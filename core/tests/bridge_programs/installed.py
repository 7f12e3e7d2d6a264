"""After `opdock.install()`, with one inter-op thread, where a blocked thread is a deadlock."""

import faulthandler
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import psutil
import pytest
import tensorflow as tf
from models import (
    CONFIG,
    MODES,
    PARAMS,
    SHARD,
    TABLE,
    X,
    close,
    custom,
    enqueue,
    expected_rnn,
    in_function,
    in_session,
    load_table,
    raw,
    receive,
    rnn,
)
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import opdock
import opdock_tpu_embedding as tpu
from opdock.bridge import layouts
from opdock.runtime import capi

PATIENCE = 60
"""Seconds for waits that end as soon as all is well."""


class Acme:
    """A third party's plugin."""

    body = None

    @opdock.hookimpl
    def opdock_kernels(self):
        def half_determinant(*, input):
            return tf.cast(raw.MatrixDeterminant(input=tf.cast(input, tf.float32)), input.dtype)

        return [
            opdock.Kernel("CrossReplicaSum", lambda input, **_: self.body(input), name="acme"),
            opdock.Kernel("MatrixDeterminant", half_determinant, name="acme"),
            opdock.Kernel("Neg", lambda x: x, name="acme", priority=1000),
            opdock.Kernel("OutfeedDequeue", lambda **_: self.body(), name="acme"),
        ]


acme = Acme()
registry = opdock.Registry([*opdock.installed_plugins(), acme])


@pytest.fixture(scope="module", autouse=True)
def bridge():
    opdock.install(registry)
    opdock.install(registry, wait=PATIENCE)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@contextmanager
def installed(**options):
    opdock.install(registry, **options)
    try:
        yield
    finally:
        opdock.install(registry, wait=PATIENCE)


def lstm_inputs(c_scale=3.0):
    rng = np.random.default_rng(1)
    shapes = {"x": (2, 3), "cs_prev": (2, 2), "h_prev": (2, 2), "w": (5, 8), "b": (8,)}
    shapes |= dict.fromkeys(("wci", "wcf", "wco"), (2,))
    inputs = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    return {**inputs, "cs_prev": inputs["cs_prev"] * c_scale}


def check_gradients(function, point, modes=MODES):
    """Against central differences of the same raw op, along a random direction."""
    rng = np.random.default_rng(2)
    weights = [rng.normal(size=y.shape).astype("f") for y in tf.nest.flatten(function(**point))]

    def loss(inputs):
        outputs = tf.nest.flatten(function(**inputs))
        return sum(tf.reduce_sum(y * w) for y, w in zip(outputs, weights, strict=True))

    def gradients():
        inputs = {name: tf.constant(value) for name, value in point.items()}
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return tf.gradients(loss(inputs), list(inputs.values()))
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            total = loss(inputs)
        return tape.gradient(total, list(inputs.values()))

    results = [mode(gradients) for mode in modes]
    for index, (name, value) in enumerate(point.items()):
        step = 1e-3 * rng.normal(size=value.shape).astype("f")
        ahead, behind = (loss({**point, name: value + sign * step}) for sign in (1, -1))
        for result in results:
            close(np.sum(result[index] * step) * 1e3, (ahead - behind) * 500, 1e-2)


def test_missing_symbols_are_named_and_port_is_suggested():
    with (
        mock.patch.dict(capi.FUNCTIONS, TF_NoSuchSymbol=(None,)),
        mock.patch.object(capi, "unavailable", capi.unavailable.__wrapped__),
        pytest.raises(opdock.OpdockError, match=r"TF_NoSuchSymbol.*opdock port"),
    ):
        opdock.install(registry)


def test_install_leaves_the_runtime_unstarted():
    assert len(tf.config.list_logical_devices("CPU")) == 2


def test_a_raw_op_runs_eagerly_in_a_function_and_in_a_session():
    for mode in MODES:
        close(mode(rnn), expected_rnn())


def test_every_float_dtype():
    for dtype, tolerance in ((tf.float16, 1e-2), (tf.bfloat16, 5e-2), (tf.float64, 1e-6)):
        for mode in MODES[:2]:
            output = mode(lambda dtype=dtype: rnn(dtype=dtype))
            assert output.dtype == dtype
            close(output, expected_rnn(), tolerance)


def test_empty_tensors_and_scalars():
    acme.body = lambda x: x + 1
    for mode in MODES:
        close(mode(lambda: rnn(X[:, :0])), expected_rnn(X[:, :0]))
        for dtype in (tf.float16, tf.bfloat16):
            close(mode(lambda dtype=dtype: custom(tf.constant(2, dtype))), 3)


def test_strings_come_out():
    strings = [b"", b"a\0b\0", b"long" * 100]
    acme.body = lambda: tf.constant(strings)
    for mode in MODES:
        output = mode(lambda: raw.OutfeedDequeue(dtype=tf.string, shape=[3]))
        assert list(np.asarray(output)) == strings


def test_a_saved_model_runs_and_trains():
    module = tf.Module()
    module.params = tf.Variable(PARAMS)
    module.serve = tf.function(lambda x: rnn(x, module.params), [tf.TensorSpec([None, None, 4])])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    close(loaded.serve(X), expected_rnn())
    check_gradients(loaded.serve, {"x": X}, MODES[:1])


def test_only_what_tensorflow_lacks_is_registered():
    assert raw.Neg(x=2.0) == -2
    matrix = np.array([[1, 1], [1, 1 + 2**-40]])
    assert float(raw.MatrixDeterminant(input=matrix)) == pytest.approx(2**-40, rel=1e-9, abs=0)
    assert raw.MatrixDeterminant(input=np.array([[1, 2], [3, 4]], np.float16)) == -2


def test_inputs_are_validated():
    lengths_too_long = {"input_h": X[:1], "input_c": X[:1], "sequence_lengths": [4, 1]}
    for mode in MODES:
        with pytest.raises(tf.errors.InvalidArgumentError, match="CudnnRNNV3: params"):
            mode(lambda: rnn(params=PARAMS[:-1]))
        with pytest.raises(tf.errors.InvalidArgumentError, match="sequence_lengths"):
            mode(lambda: raw.CudnnRNNV3(input=X, params=tf.zeros([160]), **lengths_too_long))


def test_every_exception_becomes_an_error():
    for error, kind in (
        (ValueError("bad \0 \udc80 value"), tf.errors.InvalidArgumentError),
        (RuntimeError("bad luck"), tf.errors.UnknownError),
        (SystemExit("bad exit"), tf.errors.UnknownError),
        (tf.errors.DataLossError(None, None, "bad data"), tf.errors.DataLossError),
    ):
        acme.body = mock.Mock(side_effect=error)
        for mode in MODES:
            with pytest.raises(kind, match="bad "):
                mode(lambda: custom(1.0))


def test_a_wrong_output_is_an_error():
    for body, message in ((lambda x: tf.cast(x, tf.int32), "as int32"), (lambda x: None, "None")):
        acme.body = body
        with pytest.raises(tf.errors.OpError, match=message):
            custom(1.0)


def test_a_kernel_that_calls_its_own_op_is_refused():
    for acme.body in (custom, tf.function(custom)):
        with pytest.raises(tf.errors.OpError, match="calls the op that it implements"):
            custom(1.0)


def test_64_nodes_run_at_once():
    all_here = threading.Barrier(64, timeout=PATIENCE)
    double = tf.function(lambda x: x * 2).get_concrete_function(tf.TensorSpec([]))

    def body(x):
        all_here.wait()
        return double(x)

    acme.body = body

    def fan_out():
        return [custom(x) for x in tf.unstack(tf.range(64.0))]

    # A `tf.function` would chain these stateful nodes.
    close(tf.compat.v1.wrap_function(fan_out, [])(), np.arange(64) * 2)
    close(in_session(fan_out, inter_op_parallelism_threads=1), np.arange(64) * 2)
    scales = np.linspace(-1, 1, 64)
    outputs = in_session(lambda: [rnn(X * s) for s in scales], inter_op_parallelism_threads=1)
    close(outputs, [expected_rnn(X * s) for s in scales])


def test_a_kernel_may_call_a_function_with_bridged_nodes():
    acme.body = tf.function(rnn)
    for mode in MODES:
        close(mode(lambda: custom(X)), expected_rnn())


def test_several_python_threads():
    traced = tf.function(lambda x: rnn(x)).get_concrete_function(tf.TensorSpec(X.shape))

    def work(index):
        x = X * (index / 40)
        close((rnn, traced)[index % 2](tf.constant(x)), expected_rnn(x))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(80)))


def test_inside_tf_data():
    xs = np.stack([X * (index / 10) for index in range(12)])
    for parallel in (None, 4):
        dataset = tf.data.Dataset.from_tensor_slices(xs).map(rnn, parallel).prefetch(2)
        close(list(dataset), [expected_rnn(x) for x in xs])
    next(iter(dataset.repeat()))  # The iterator is dropped while its nodes run.


def test_inside_while_loops():
    acme.body = lambda x: x + 1

    def count():
        return tf.while_loop(lambda x: x < 500, lambda x: [custom(x)], [tf.constant(0.0)])

    close(in_function(count), [500])
    close(in_session(count), [500])
    # With no pool, whichever thread finishes a node also starts the next.
    close(in_session(count, inter_op_parallelism_threads=-1), [500])


def test_a_node_is_folded_during_import():
    with tf.Graph().as_default() as graph:
        sizes = {"num_layers": 1, "num_units": 2, "input_size": 3}
        tf.fill(raw.CudnnRNNParamsSize(**sizes, T=tf.float32, S=tf.int32), 0.0, name="params")

    def imported():
        (params,) = tf.import_graph_def(graph.as_graph_def(), return_elements=["params:0"])
        assert params.shape == [56]
        return params

    close(in_session(imported), np.zeros(56))
    close(in_function(imported), np.zeros(56))


def test_a_node_runs_on_its_own_cpu():
    acme.body = lambda x: tf.constant(float(tf.identity(x).device[-1]))

    def on_second_cpu():
        with tf.device("/CPU:1"):
            return custom(0.0)

    assert [on_second_cpu(), in_function(on_second_cpu), custom(0.0)] == [1, 1, 0]


def test_xla_refuses_a_bridged_node():
    with pytest.raises(tf.errors.InvalidArgumentError, match="CudnnRNNV3"):
        tf.function(rnn, jit_compile=True)()


def descend(variable, size=2):
    half = {"alpha": 0.5, "l1": 0, "l2": 0, "delta": [1] * size}
    scalars = {name: tf.constant(value, tf.float16) for name, value in half.items()}
    return raw.ResourceApplyProximalGradientDescent(var=variable.handle, **scalars)


def test_variables_are_updated():
    variable = tf.Variable([1, 2], dtype=tf.float16)
    if capi.unavailable(variables=True):
        with pytest.raises(tf.errors.OpError, match="No OpKernel"):
            descend(variable)
        return
    earlier = variable.read_value()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(descend, [variable] * 8))
    with pytest.raises(tf.errors.InvalidArgumentError, match="delta"):
        descend(variable, size=3)
    close(variable, [-3, -2])
    close(earlier, [1, 2])

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.Variable([1, 2], dtype=tf.float16)
        with pytest.raises(tf.errors.OpError, match="variable"):
            session.run(step := descend(variable))
        session.run(variable.initializer)
        session.run(step)
        close(session.run(variable), [0.5, 1.5])


def test_one_variable_as_two_changed_inputs_is_refused():
    if reason := capi.unavailable(variables=True):
        pytest.skip(reason)
    variable = tf.Variable([1, 2], dtype=tf.float16)
    handles = {"var": variable.handle, "accum": tf.identity(variable.handle)}
    scalars = dict.fromkeys(("lr", "l1", "l2"), tf.constant(1, tf.float16))
    with pytest.raises(tf.errors.InvalidArgumentError, match="the same variable"):
        raw.ResourceApplyProximalAdagrad(**handles, **scalars, grad=tf.ones([2], tf.float16))
    close(variable, [1, 2])


def test_the_cells_have_gradients():
    check_gradients(lambda **x: raw.LSTMBlockCell(**x, use_peephole=True), lstm_inputs())
    given = lstm_inputs()
    w, b = given["w"], given["b"]
    gru = {"w_ru": w[:, :4], "w_c": w[:, 4:6], "b_ru": b[:4], "b_c": b[4:6]}
    check_gradients(raw.GRUBlockCell, {"x": given["x"], "h_prev": given["h_prev"], **gru})


def block(op):
    length = np.int64(2)
    return lambda x, **rest: op(
        seq_len_max=length, x=tf.stack([x, -x]), cell_clip=0.7, use_peephole=True, **rest
    )


def test_the_block_gradients_are_corrected():
    check_gradients(block(raw.BlockLSTM), lstm_inputs())
    check_gradients(block(raw.BlockLSTMV2), lstm_inputs(), MODES[:1])


def test_a_tensor_given_twice_gets_both_gradients_also_on_an_absent_gpu():
    fixed = {name: value for name, value in lstm_inputs().items() if "prev" not in name}
    with tf.device("/GPU:7"):
        point = {"h": lstm_inputs()["h_prev"]}
        check_gradients(lambda h: raw.LSTMBlockCell(cs_prev=h, h_prev=h, **fixed), point, MODES[:1])


def test_gradients_can_be_left_alone():
    with installed(gradients=False):
        with pytest.raises(LookupError):
            check_gradients(raw.LSTMBlockCell, lstm_inputs(), MODES[:1])
        with pytest.raises(AssertionError):
            check_gradients(block(raw.BlockLSTM), lstm_inputs(), MODES[:1])


def test_cudnn_ops_have_gradients():
    def through_canonical(x, params):
        model = {"num_layers": 1, "num_units": 5, "input_size": 4, "rnn_mode": "rnn_tanh"}
        weights, biases = raw.CudnnRNNParamsToCanonical(params=params, num_params=2, **model)
        return rnn(x, raw.CudnnRNNCanonicalToParams(weights=weights, biases=biases, **model))

    check_gradients(through_canonical, {"x": X, "params": PARAMS})


def test_a_kernels_own_tape_records_where_the_callers_is_paused():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            square = x * x
        return tape.gradient(square, x, unconnected_gradients="zero")

    acme.body = slope
    with tf.init_scope():
        close(custom(3.0), 6)


def test_an_embedding_step_needs_no_order():
    def step():
        activations = receive()
        sent = raw.SendTPUEmbeddingGradients(inputs=[activations], learning_rates=[], config=CONFIG)
        return activations, sent, enqueue([1, 3], "train")

    for mode in (lambda build: in_function(lambda: build()[:1]), in_session):
        with tpu.fresh_engine():
            load_table()
            close(mode(step)[0], TABLE[[1, 3]])
            table = raw.RetrieveTPUEmbeddingStochasticGradientDescentParameters(**SHARD)
            close(table, TABLE * [[1], [0.5], [1], [0.5], [1]])


def test_a_waiting_recv_holds_up_nothing():
    with tpu.fresh_engine(), ThreadPoolExecutor(3) as threads:
        load_table()
        waiting = [threads.submit(mode, receive) for mode in MODES]
        close(in_function(rnn), expected_rnn())
        time.sleep(0.2)
        assert not any(future.done() for future in waiting)
        for _ in waiting:
            in_function(lambda: [enqueue([4, 0])][:0])
        for future in waiting:
            close(future.result(PATIENCE), TABLE[[4, 0]])


def test_a_recv_waits_for_a_bounded_time():
    with tpu.fresh_engine(), installed(wait=0.2):
        load_table()
        for mode in MODES:
            with pytest.raises(tf.errors.DeadlineExceededError, match="nothing is queued"):
                mode(receive)
        enqueue([2, 2])
        close(receive(), TABLE[[2, 2]])


@pytest.fixture
def session():
    """A Session with a loaded table. Its ops are built inside the test."""
    with tpu.fresh_engine():
        load_table()
        config = tf.compat.v1.ConfigProto(
            use_per_session_threads=True, inter_op_parallelism_threads=4
        )
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            yield session


def within(milliseconds):
    return tf.compat.v1.RunOptions(timeout_in_ms=milliseconds)


def never(after):
    """An op that blocks until its step is cancelled."""
    with tf.control_dependencies([after]):
        return tf.queue.FIFOQueue(1, tf.float32).dequeue()


def test_a_timeout_ends_a_waiting_recv(session):
    activations, start = receive(), time.monotonic()
    with pytest.raises(tf.errors.DeadlineExceededError):
        session.run(activations, options=within(100))
    assert time.monotonic() - start < PATIENCE / 2
    session.run(enqueue([2, 2]))
    close(session.run(activations), TABLE[[2, 2]])


@pytest.mark.skipif(not layouts.SEES_CANCELLATION, reason="this TensorFlow's layout is not known")
def test_another_nodes_error_ends_a_waiting_recv(session):
    failing, start = tf.py_function(lambda: time.sleep(0.1) or 1 / 0, [], []), time.monotonic()
    with pytest.raises(tf.errors.OpError, match="division by zero"):
        session.run([receive(), failing])
    assert time.monotonic() - start < PATIENCE / 2


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("way", ["run", "function", "callable", "keras"])
def test_a_timeout_after_the_recv_puts_its_batch_back(session, mode, way):
    for ids in ([1, 2], [3, 4]):
        session.run(enqueue(ids, mode))
    activations = in_function(receive) if way == "function" else receive()
    blocked = never(after=activations)
    with pytest.raises(tf.errors.DeadlineExceededError):
        if way == "callable":
            session.make_callable(blocked, accept_options=True)(options=within(200))
        elif way == "keras":
            request = CallableOptions(fetch=[blocked.name], run_options=within(200))
            session._make_callable_from_options(request)()
        else:
            session.run(blocked, options=within(200))
    close(session.run(activations), TABLE[[1, 2]])


def test_a_timeout_takes_back_the_steps_own_batch_but_not_one_that_has_trained(session):
    with tf.control_dependencies([enqueue([0, 0])]):
        own = receive()
    sent = raw.SendTPUEmbeddingGradients(inputs=[receive()], learning_rates=[], config=CONFIG)
    with pytest.raises(tf.errors.DeadlineExceededError):
        session.run(never(after=own), options=within(200))
    for ids, mode in ([1, 2], "train"), ([2, 3], "inference"):
        session.run(enqueue(ids, mode))
    with pytest.raises(tf.errors.DeadlineExceededError):
        session.run(never(after=sent), options=within(1000))
    close(session.run(receive()), TABLE[[2, 3]] * [[0.5], [1]])


def test_polling_with_a_timeout_loses_no_batch(session):
    ids = tf.compat.v1.placeholder(tf.int32, [2])
    enqueued, activations = enqueue(ids), receive()
    batches = [[index % 5, index // 5 % 5] for index in range(100)]

    def produce():
        for batch in batches:
            time.sleep(0.005)
            session.run(enqueued, {ids: batch})

    received, deadline = [], time.monotonic() + PATIENCE
    with ThreadPoolExecutor(1) as threads:
        threads.submit(produce)
        while len(received) < len(batches) and time.monotonic() < deadline:
            with suppress(tf.errors.DeadlineExceededError):
                received.append(session.run(activations, options=within(5 + len(received) % 5)))
    close(received, TABLE[batches])


def test_a_timeout_of_a_recv_that_threads_share_is_an_error_if_it_took_a_batch(session):
    activations, enqueued = receive(), enqueue([1, 2])
    blocked = never(after=activations)

    def poll(_):
        try:
            session.run(blocked, options=within(1000))
        except tf.errors.OpError as error:
            return type(error).__name__

    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(poll, range(2))) == {"DeadlineExceededError"}
        errors = threads.map(poll, range(2))
        time.sleep(0.3)
        session.run(enqueued)
        if "DataLossError" not in list(errors):  # The batch was traced, as one thread came first.
            close(session.run(activations, options=within(1000)), TABLE[[1, 2]])


def test_a_timeout_puts_back_nothing_that_an_eager_call_or_a_function_took(session):
    with tf.control_dependencies([never(after=tf.no_op())]):
        activations = receive()

    def take_in_another_thread():
        time.sleep(0.05)
        for mode in MODES[:2]:
            enqueue([1, 2])
            mode(receive)

    with ThreadPoolExecutor(1) as threads:
        taken = threads.submit(take_in_another_thread)
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(activations, options=within(700))
        taken.result()
    session.run(enqueue([3, 4]))
    close(session.run(receive()), TABLE[[3, 4]])


def test_seeded_dropout_repeats_in_a_new_session():
    def three_runs(op):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x, h = tf.ones([2, 8, 1]), tf.ones([2, 8, 1])
            inputs = {"input": x, "input_h": h, "input_c": h, "params": tf.ones([32]) / 4}
            output = op(**inputs)[0]
            return np.stack([session.run(output) for _ in range(3)])

    attrs = {"dropout": 0.5, "seed": 5, "seed2": -7}
    first, second = (three_runs(lambda **x: raw.CudnnRNN(**x, **attrs)) for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first[0], first[1])
    close(first, three_runs(opdock.ops.CudnnRNN(**attrs).call))


def test_faulthandler_keeps_its_signal():
    acme.body, received = lambda x: x, []
    signal.signal(signal.SIGUSR2, lambda *_: received.append(True))
    with tempfile.TemporaryFile("w+") as log:
        faulthandler.register(signal.SIGUSR2, log, chain=True)
        custom(1.0)
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
        log.seek(0)
        assert "test_faulthandler_keeps_its_signal" in log.read()
    assert received


def test_signals_reach_the_program():
    def signalled(x):
        for _ in range(times):
            signal.raise_signal(number)
        finished.append(number)
        return x

    acme.body, finished = signalled, []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    for number, kind, args in (
        (signal.SIGINT, KeyboardInterrupt, ()),
        (signal.SIGUSR1, SystemExit, (7,)),
    ):
        for times in (1, 2):  # Only the second cuts the kernel short.
            with pytest.raises(kind) as caught:
                custom(1.0)
            assert caught.value.args == args, (number, times)
    assert finished == [signal.SIGINT, signal.SIGUSR1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_leaves_a_debugger_in_place():
    def interrupted(x):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    acme.body, debugger, before = interrupted, lambda *_: None, sys.gettrace()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(debugger)
    try:
        with pytest.raises(KeyboardInterrupt):
            custom(1.0)
        assert (sys.gettrace(), sys.getprofile()) == (debugger, None)
    finally:
        sys.settrace(before)


def test_an_interrupt_at_any_moment_neither_hangs_nor_is_lost():
    acme.body = lambda x: x
    # Tensors alone: TensorFlow itself can crash if it is interrupted while it converts a list.
    inputs = {"input": tf.constant(1.0), "group_assignment": tf.constant([[0]])}
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops what a finalizer raises, such as those of earlier tests' garbage.
    for microseconds in range(100, 2100, 5):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
            for _ in range(1000):
                raw.CrossReplicaSum(**inputs)
    gc.enable()
    assert custom(1.0) == 1 and tf.executing_eagerly()


def test_memory_is_flat_over_20000_calls():
    acme.body = lambda x: x
    x, groups = tf.zeros([1024]), tf.constant([[0]])

    @tf.function
    def in_graph(count):
        return tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, custom(y)), (0, x))

    def resident_after(count):
        in_graph(tf.constant(count))
        for _ in range(count):
            raw.CrossReplicaSum(input=x, group_assignment=groups)
        gc.collect()
        return psutil.Process(os.getpid()).memory_info().rss

    warm = resident_after(1000)
    assert resident_after(10_000) - warm < 1_000_000
