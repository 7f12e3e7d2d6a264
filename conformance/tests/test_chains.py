"""Runs of `--chains`, on a Session with its optimizer off in which wrong rewrites are planted."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import ChainStep, Kernel
from opdock.extend import Converter
from opdock.extend.models import PlainSession, frozen_function
from opdock_conformance import conform, faults
from opdock_conformance.chains.drawing import draw_chain
from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options
from opdock_conformance.parts.merging import merged
from opdock_conformance.reports.scoreboard import board, page
from opdock_conformance.results import Report


def convert(program, rewrite):
    graph_def = program.graph_def()
    nodes = {node.name: node for node in graph_def.node}
    for node in graph_def.node:
        rewrite(node, nodes.get(node.input[0]) if node.input else None)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    inputs, outputs = ([p.tensor for p in ports] for ports in (program.inputs, program.outputs))
    return lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))


def nothing(node, source):
    pass


def relu_skips_a_negation(node, source):
    if node.op == "Relu" and source.op == "Neg":
        node.input[0] = source.input[0]


def tanh_is_sigmoid(node, source):
    node.op = "Sigmoid" if node.op == "Tanh" else node.op


def lacks_tanh(node, source):
    if node.op == "Tanh":
        raise RuntimeError("there is no Tanh")


def refuses_the_pair(node, source):
    if node.op == "Relu" and source.op == "Neg":
        raise RuntimeError("the fused op is not supported")


def plugin(rewrites, steps=(), name="planted"):
    def rewrite(node, source):
        for each in rewrites:
            each(node, source)

    converter = Converter(functools.partial(convert, rewrite=rewrite))
    kernel = Kernel(
        "Identity", tf.raw_ops.Identity, name=name, only_when_named=True, converter=converter
    )

    class Plugin:
        opdock_kernels = staticmethod(opdock.hookimpl(lambda: [kernel]))
        opdock_chain_steps = staticmethod(opdock.hookimpl(lambda: list(steps)))

    return Plugin()


STEPS = [
    ChainStep("pair", lambda c, x: tf.tanh(tf.nn.relu(-(x + c.constant(x, "ordinary")))), aimed=1),
    ChainStep("shift", lambda c, x: x + 1),
]


@pytest.fixture
def results(examine):
    def run(*rewrites, plugins=(), steps=STEPS, chains=3, name="planted", **options):
        registry = opdock.Registry([*plugins, plugin(rewrites, steps, name)])
        found = examine(registry, chains=chains, kernel=name, **options)
        return [part.result for evidence in found for part in evidence.parts or [evidence]]

    return run


def outcomes(results):
    return {(result.status, *result.ops) for result in results}


def test_nothing_fails_with_the_optimizer_off(results):
    found = results(nothing, plugins=["standard"], steps=(), chains=60, seed=3)
    assert [(r.status, r.check) for r in found] == [("passed", "values.chain")] * 60
    assert {result.dtype for result in found} == {"float32", "int32"}


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_truth_keeps_the_padding_that_onednn_would_merge_away(in_a_loop):
    def total(x):
        padded = tf.pad(x, [[1, 0], [0, 0], [0, 0], [0, 0]])
        return tf.reduce_sum(tf.nn.conv2d(padded, tf.ones([1, 1, 1, 1]), 1, "VALID") + 1)

    def loop(x):
        return tf.while_loop(lambda y: y < 1, lambda y: [y + total(x)], [0.0])[0]

    x = np.ones((1, 1, 1, 1), np.float32)
    traced = tf.function(loop if in_a_loop else total, autograph=False).get_concrete_function(x)
    assert PlainSession(frozen_function(traced))([x]) == [3]


def test_chains_that_reduce_to_one_pattern_are_one_fault(results):
    found = results(relu_skips_a_negation)
    (fault,) = faults.unexpected(faults.named(found))
    assert outcomes(fault.results) == {("failed", "Neg", "Relu")}
    assert (fault.name, fault.lead.severity) == ("Neg + Relu on planted: wrong result", "wrong")
    assert len({result.id for result in fault.results}) == len(fault.results) >= 3


def test_a_fault_of_one_op_is_that_ops_and_hides_no_other(results):
    found = results(relu_skips_a_negation, tanh_is_sigmoid)
    assert outcomes(found) == {("failed", "Tanh"), ("failed", "Neg", "Relu")}


def test_a_lacking_op_is_unsupported_and_hides_no_fault(results):
    assert {(r.status, r.op, r.unsupported) for r in results(lacks_tanh)} == {
        ("skipped", "Tanh", True)
    }
    assert ("failed", "Neg", "Relu") in outcomes(results(lacks_tanh, relu_skips_a_negation))


def test_a_refusal_of_ops_that_each_convert_is_a_failure(results):
    found = results(refuses_the_pair)
    assert outcomes(found) == {("failed", "Neg", "Relu")}
    assert {result.severity for result in found} == {"error"}


def test_a_more_exact_rewrite_is_no_fault(results):
    def cancels(node, source):
        if node.op == "Sub" and source.op == "AddV2":
            node.op, node.input[:] = "Identity", source.input[:1]

    steps = [ChainStep("there and back", lambda c, x: (x + 1e4) - 1e4, aimed=1)]
    assert outcomes(results(cancels, steps=steps)) == {("passed",)}


def test_a_record_excuses_no_other_rewrite_of_its_ops(results):
    """TFLite is known to take a norm over all axes for one over the last."""

    def loses_the_root(node, source):
        node.op = "Reciprocal" if node.op == "Rsqrt" and source.op == "Maximum" else node.op

    def over_the_last_axis(c, x):
        return tf.nn.l2_normalize(x, -1)

    steps = [ChainStep("norm", over_the_last_axis, aimed=10**4)]
    found = results(loses_the_root, plugins=["standard"], steps=steps, chains=1, name="tflite")
    assert {result.status for result in found} == {"failed"}


def test_a_chain_depends_on_its_seed_and_number_alone():
    registry = opdock.Registry(["standard"])
    steps = [step for _, step in registry.collect("opdock_chain_steps", ChainStep)]

    def fingerprint(seed, number):
        drawn = draw_chain(steps, seed, number, "float32")
        return drawn.steps, [array.tobytes() for call in drawn.calls for array in call]

    assert fingerprint(1, 5) == fingerprint(1, 5)
    assert fingerprint(2, 5) != fingerprint(1, 5) != fingerprint(1, 6)


def test_no_call_leaves_an_ops_domain():
    steps = [ChainStep("root", lambda c, x: tf.maximum(tf.sqrt(x), 1), aimed=1)]
    calls = draw_chain(steps, 0, 0, "float32").calls
    assert len(calls) >= 2
    assert all(np.min(call[0]) >= 0 for call in calls)


@pytest.mark.parametrize(
    "options", [{"chains": 0}, {"chains": 10**9}, {"chains": 5, "op": "Relu"}], ids=str
)
def test_mistaken_options_are_refused(options):
    with pytest.raises(UsageError, match="chains"):
        Options.checked(options)


def test_a_run_needs_steps_and_a_known_dtype(results):
    with pytest.raises(UsageError, match="no plugin has steps"):
        results(nothing, steps=())
    with pytest.raises(UsageError, match="complex64"):
        results(nothing, dtype="complex64")


def test_listing_ops_loads_no_steps():
    code = (
        "import sys, opdock; opdock.Registry(['standard']).named_specs();"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_shards_merge_and_a_run_resumes(tmp_path):
    parts = [(str(i), conform(chains=4, shard=(i, 2), jobs=1)) for i in (1, 2)]
    whole = merged(parts)
    assert whole.ok
    assert len({result.task_id for result in whole.results}) == 4
    (tmp_path / "old.json").write_text(whole.model_dump_json())
    resumed = conform(chains=4, resume=tmp_path / "old.json", jobs=1)
    passed = [result for result in whole.results if result.status == "passed"]
    assert passed
    assert [result for result in resumed.results if result.status == "passed"] == passed


def test_the_scoreboard_counts_chain_faults_in_their_implementations_column(results, tmp_path):
    found = results(relu_skips_a_negation, tanh_is_sigmoid, chains=1)
    of_an_op = found[0].changed(check="values", status="passed", op="Tanh")
    for name, own in (("ops", [of_an_op]), ("chains", found)):
        own = [result.changed(part_of="the chain") for result in own]
        (tmp_path / f"{name}.json").write_text(
            Report(environment={}, results=own).model_dump_json()
        )
    scores = board.read([tmp_path / "ops.json", tmp_path / "chains.json"])
    assert [each.name for each in scores.implementations] == ["ops"]
    totals = {"chain faults": ["1"], "faults of one op": ["1"], "chains judged": ["1"]}
    assert scores.chain_totals == totals
    assert "chain faults" in page.render(scores)
    assert board.read([tmp_path / "chains.json"]).chain_totals == totals
