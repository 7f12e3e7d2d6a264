"""A scenario's steps can pass handles on, run in a loop and have gradients, and each can fail."""

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import Kernel, Loop, OpSpec, Scenario, Step
from opdock_conformance.examiner import Examiner
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.oracle.failures import Failure, KitError


@pytest.fixture
def run(plugin_of):
    """Runs one check of a spec in this process, and raises what it finds."""

    def run(spec, check, kernels=()):
        registry = opdock.Registry([plugin_of([spec], kernels)])
        names = tuple(kernel.name for kernel in kernels)
        examiner = Examiner(registry, Setup(Options(op=(spec.op,), kernel=names)))
        exam = examiner.exam_of(next(t for t in examiner.plan().tasks if t.check == check))
        exam.run(next(exam.cases()))

    return run


def table(rng):
    types = {"key_dtype": "int64", "value_dtype": "float32"}
    made = Step("AnonymousMutableHashTable", types)
    handle, keys = {"table_handle": made.output("table_handle")}, rng.permutation(3)
    filled = Step("LookupTableInsertV2", {}, {**handle, "keys": keys, "values": np.float32(keys)})
    return [made, filled, Step("LookupTableSizeV2", {}, handle, {"size": 3})]


@pytest.mark.parametrize("check", ["state.table", "shapes", "modes.function", "placement.graph"])
def test_a_step_takes_the_handle_of_a_resource(run, check):
    run(OpSpec("LookupTableSizeV2", scenarios=[Scenario("table", table)]), check)


def test_a_wrong_kernel_behind_a_handle_fails(run):
    def one_more(table_handle):
        return tf.raw_ops.LookupTableSizeV2(table_handle=table_handle) + 1

    spec = OpSpec("LookupTableSizeV2", scenarios=[Scenario("table", table)])
    with pytest.raises(Failure, match=r"step 3 \(LookupTableSizeV2\) of table, size is 4"):
        run(spec, "state.table", [Kernel(spec.op, one_more, name="one_more")])


def products(traced, third=24, slope=20):
    """2 * 3 * 4 * 5, one factor in each turn, and the slope of that by the factor 3."""

    def steps(rng):
        def array(value):
            return np.array(value, np.float32)

        start = Step("Identity", {}, {"input": array(2)})
        one = Step("Mul", {}, {"x": start.output("output"), "y": array(3)}, {"z": array(6)})
        one.gradients["y"] = array(2 * slope)
        two = Step("Mul", {}, {"x": one.output("z"), "y": array(4)}, {"z": array(third)})
        last = Step("Mul", {}, {"x": two.output("z"), "y": array(5)}, {"z": array(120)})
        end = Step("Identity", {}, {"input": last.output("z")}, upstream={"output": array(1)})
        return [start, Loop([[one], [two], [last]]), end]

    return OpSpec("Mul", scenarios=[Scenario("products", steps, traced=traced)])


@pytest.mark.parametrize("traced", [False, True])
def test_each_turn_and_each_gradient_of_a_loop_is_judged(run, traced):
    run(products(traced), "state.products")
    with pytest.raises(Failure, match=r"step 3 \(Mul\) of products, z is 24, expected 25"):
        run(products(traced, third=25), "state.products")
    with pytest.raises(Failure, match=r"step 2 \(Mul\) of products, the gradient of y is 40"):
        run(products(traced, slope=21), "state.products")


def test_an_output_of_no_earlier_step_is_the_scenarios_fault(run):
    elsewhere = Step("Neg", {}, {"x": np.ones(1, np.float32)})
    stray = Scenario("stray", lambda rng: [Step("Neg", {}, {"x": elsewhere.output("y")})])
    with pytest.raises(KitError, match="expected an output that an earlier step gave"):
        run(OpSpec("Neg", scenarios=[stray]), "state.stray")


def test_a_scenario_is_unsupported_where_another_of_its_ops_has_no_kernel(examine, plugin_of):
    def steps(rng):
        x = np.float32([1, 2])
        summed = Step("CrossReplicaSum", {}, {"input": x, "group_assignment": np.int32([[0]])})
        return [summed, Step("Neg", {}, {"x": summed.output("output")}, {"y": -x})]

    spec = OpSpec("Neg", scenarios=[Scenario("after_a_sum", steps)])
    registry = opdock.Registry([plugin_of(specs=[spec])])
    (evidence,) = examine(registry, op="Neg", dtype="float32", check="state.after_a_sum")
    assert evidence.result.unsupported and "needs CrossReplicaSum" in evidence.result.message
