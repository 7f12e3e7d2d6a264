"""Declarations against TensorFlow's OpDefs, and the builders that are made from OpDefs."""

import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import ops
from opdock.runtime import _tf_private, opdefs

DECLARED = [
    op.schema for op in opdock.Registry(["lstm", "optimizers", "cudnn", "tpu_embedding"]).ops()
]


def test_the_four_families_are_whole():
    assert len(DECLARED) == 8 + 30 + 11 + 40


@pytest.mark.parametrize("ours", DECLARED, ids=lambda schema: schema.name)
def test_a_declaration_agrees_with_tensorflows(ours):
    theirs = opdefs.builder_class(ours.name).schema
    for side in ("input_args", "output_args"):
        assert list(getattr(ours, side)) == list(getattr(theirs, side))
        for name, arg in getattr(ours, side).items():
            other = getattr(theirs, side)[name]
            assert ("resource" if arg.resource else arg.dtype) == other.dtype
            assert (arg.count and arg.count.name) == (other.count and other.count.name)
    assert {*ours.attributes, *ours.inferred} == set(theirs.attributes)
    assert ours.inferred == theirs.inferred
    for name in theirs.attributes.keys() - theirs.inferred:
        mine, other = ours.attributes[name], theirs.attributes[name]
        if other.required:  # None stands for "worked out from the inputs".
            assert mine.required or mine.default is None
        else:
            assert mine.default == mine.validate(ours.name, other.default)


@pytest.mark.parametrize("schema", DECLARED, ids=lambda schema: schema.name)
def test_a_declaration_takes_every_dtype_that_tensorflow_has_a_kernel_for(schema):
    for kernel in _tf_private.get_registered_kernels_for_op(schema.name).kernel:
        for constraint in kernel.constraint if kernel.device_type == "CPU" else ():
            served = {tf.as_dtype(number).name for number in constraint.allowed_values.list.type}
            assert served <= set(schema.attributes[constraint.name].allowed)


def test_every_raw_op_has_a_schema():
    registry = opdock.Registry(plugins=[])
    names = [name for name in dir(tf.raw_ops) if name[0].isupper()]
    assert len(names) > 1000
    for name in names:
        schema, definition = registry.op(name).schema, _tf_private.op_def(name)
        assert len(schema.result_type._fields) == len(definition.output_arg)
        assert len(schema.attrs.model_fields) + len(schema.inferred) == len(definition.attr)


SAMPLES = [
    (
        lambda: ops.MatMul().transpose_a(True),
        {"a": [[1, 2]], "b": [[1.5]]},
        {"product": [[1.5], [3]]},
    ),
    (lambda: ops.Sum().keep_dims(True), {"input": [1, 2], "reduction_indices": 0}, {"output": [3]}),
    (lambda: ops.ConcatV2(), {"values": [[1], [2, 3]], "axis": 0}, {"output": [1, 2, 3]}),
    (lambda: ops.Split(num_split=2), {"split_dim": 0, "value": [4, 5]}, {"output": [[4], [5]]}),
    (lambda: ops.Unique().out_idx(tf.int64), {"x": [7, 7, 8]}, {"y": [7, 8], "idx": [0, 0, 1]}),
    (lambda: ops.Cast().DstT(np.int32), {"x": [1.9]}, {"y": [1]}),
    (lambda: ops.StringJoin().separator("-"), {"inputs": ["a", "b"]}, {"output": b"a-b"}),
    (lambda: ops.EnsureShape().shape([None]), {"input": [1.0]}, {"output": [1.0]}),
    (lambda: ops.IdentityN(), {"input": [1, 2.5]}, {"output": [1, 2.5]}),
    (lambda: ops.Squeeze().squeeze_dims([0]), {"input": [[6]]}, {"output": [6]}),
    (lambda: ops.LogicalNot(), {"x": [True]}, {"y": [False]}),
    (lambda: ops.NoOp(), {}, {}),
]


@pytest.mark.parametrize(("make", "inputs", "expected"), SAMPLES)
def test_a_varied_sample_is_called_and_built(make, inputs, expected):
    def plain(outputs):
        return {name: np.asarray(value).tolist() for name, value in outputs.items()}

    builder = make()
    assert plain(builder.call(**inputs)._asdict()) == expected
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inst = builder.build(**inputs)
        assert inst.op.type == builder.schema.name
        assert plain(session.run({name: getattr(inst, name) for name in expected})) == expected


def test_a_tensor_can_be_an_attribute():
    with tf.Graph().as_default():
        constant = ops.Const(value=[3, 4], dtype="int32").build().output
    assert tf.get_static_value(constant).tolist() == [3, 4]


def test_variables_and_functions_are_passed_as_raw_ops_take_them():
    var = tf.Variable(2.0)
    ops.AssignAddVariableOp().call(resource=var, value=1.5)
    double = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([]))
    (result,) = ops.PartitionedCall(f=double, Tout=[tf.float32]).call(args=[var]).output
    assert result.numpy() == 7


def test_dtypes_that_disagree_are_refused():
    with pytest.raises(opdock.SchemaError, match="expected T = float32 from a"):
        ops.MatMul().call(a=tf.ones([1, 1]), b=tf.ones([1, 1], tf.float64))


@pytest.mark.slow
def test_an_op_from_a_loaded_library_is_served_and_taken_names_get_an_underscore(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")
    (tmp_path / "op.c").write_text("""
        void* TF_NewStatus(void);
        void* TF_NewOpDefinitionBuilder(const char*);
        void TF_OpDefinitionBuilderAddInput(void*, const char*);
        void TF_OpDefinitionBuilderAddOutput(void*, const char*);
        void TF_OpDefinitionBuilderAddAttr(void*, const char*);
        void TF_RegisterOpDefinition(void*, void*);
        __attribute__((constructor)) static void declare(void) {
            void* op = TF_NewOpDefinitionBuilder("OpdockLoaded");
            TF_OpDefinitionBuilderAddInput(op, "lambda: float");
            TF_OpDefinitionBuilderAddInput(op, "x: float");
            TF_OpDefinitionBuilderAddOutput(op, "op: float");
            TF_OpDefinitionBuilderAddOutput(op, "y: float");
            TF_OpDefinitionBuilderAddAttr(op, "call: int = 1");
            TF_RegisterOpDefinition(op, TF_NewStatus());
        }""")
    library = tmp_path / "op.so"
    link = tf.sysconfig.get_link_flags()
    subprocess.run(
        [compiler, "-shared", "-fPIC", tmp_path / "op.c", "-o", library, *link], check=True
    )
    assert not hasattr(ops, "OpdockLoaded")
    tf.load_op_library(str(library))
    with tf.Graph().as_default():
        inst = ops.OpdockLoaded().call_(5).build(lambda_=1.0, x=2.0)
    assert (inst.op.get_attr("call"), inst.lambda_.index) == (5, 0)
    assert (inst.op_, inst.y) == tuple(inst.op.outputs)
