"""Cases for the cuDNN tests."""

from dataclasses import asdict

import numpy as np
import pytest

from opdock import ops
from opdock_cudnn import Layout, reference

DIFFERENTIABLE = ("input", "input_h", "input_c", "params")


class Case:
    """A call of CudnnRNNV3 with random inputs, and random gradients for its outputs."""

    def __init__(self, lengths=(5, 2, 4), time=5, time_major=True, dtype="float64", **model):
        self.layout = layout = Layout(**{"num_layers": 2, "num_units": 4, "input_size": 6, **model})
        sizes = ("num_layers", "num_units", "input_size")
        self.attrs = {k: v for k, v in asdict(layout).items() if k not in sizes}
        self.attrs.update(time_major=time_major)
        self.builder = ops.CudnnRNNV3(**self.attrs)
        self.is_lstm = layout.rnn_mode == "lstm"
        rng = np.random.default_rng(7)

        def random(first, width):
            shape = (first, len(lengths)) if time_major else (len(lengths), first)
            return rng.normal(size=(*shape, width)).astype(dtype)

        directions = 2 if layout.direction == "bidirectional" else 1
        passes, width = layout.num_layers * directions, layout.num_proj or layout.num_units
        self.inputs = {
            "input": random(time, layout.input_size),
            "input_h": random(passes, width),
            "input_c": random(passes, layout.num_units),
            "params": rng.uniform(-0.5, 0.6, layout.size).astype(dtype),
            "sequence_lengths": np.array(lengths, np.int32),
        }
        self.upstream = {
            "output_backprop": random(time, directions * width),
            "output_h_backprop": random(passes, width),
            "output_c_backprop": random(passes, layout.num_units),
        }

    def defined(self, outputs, grads):
        """The outputs and then the gradients, less those of c where there is no c."""
        results = [*outputs[:3], *grads]
        return results if self.is_lstm else [r for i, r in enumerate(results) if i not in (2, 5)]

    def by_reference(self):
        call = {**self.inputs, **self.attrs, "dropout": 0.0}
        call.update({name: self.inputs[name].astype("float64") for name in DIFFERENTIABLE})
        outputs = reference.forward(is_training=True, **call)
        return self.defined(outputs, reference.backprop(**call, **self.upstream))

    def by_tape(self, inputs, forward=None):
        import tensorflow as tf

        inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
        sources = [inputs[name] for name in DIFFERENTIABLE]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = list((forward or self.builder.call)(**inputs))[: 3 if self.is_lstm else 2]
        upstream = list(map(tf.constant, self.upstream.values()))[: len(outputs)]
        return self.defined([*outputs, None], tape.gradient(outputs, sources, upstream))

    def by_backprop(self, inputs, **attrs):
        outputs = ops.CudnnRNNV3(**self.attrs, **attrs).call(**inputs)
        backprop = ops.CudnnRNNBackpropV3(**self.attrs, **attrs)
        return self.defined(outputs, backprop.call(**inputs, **outputs._asdict(), **self.upstream))

    def specs(self, ranks=True):
        """The inputs' signature with no size known, and perhaps no rank."""
        import tensorflow as tf

        return {
            name: tf.TensorSpec([None] * array.ndim if ranks else None, array.dtype)
            for name, array in self.inputs.items()
        }


@pytest.fixture
def make_case():
    return Case


@pytest.fixture
def assert_all_close():
    def check(got, wanted, tolerance=1e-9):
        for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            ours, theirs = np.asarray(ours, "float64"), np.asarray(theirs, "float64")
            np.testing.assert_allclose(
                ours, theirs, tolerance, tolerance, False, f"result {index}", strict=True
            )

    return check
