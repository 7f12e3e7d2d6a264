"""A process of stock TensorFlow in which opdock cannot be imported. It runs ported models.

Tests load this file with `runpy`, and call its functions in that process through `Stock`.
"""

import os
import pickle
import subprocess
import sys
import traceback

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


class Stock:
    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-P", __file__], **pipes)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __call__(self, function, *arguments):
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        failure, result = pickle.load(self._process.stdout)
        if failure:
            raise RuntimeError(failure)
        return result


def read_graph(path):
    return v1.GraphDef.FromString(path.read_bytes())


def run_graph(path, fetches, feeds=None):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(read_graph(path), name="")
        return session.run(fetches, feeds)


def run_graph_on_each(path, fetches, many_feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(read_graph(path), name="")
        return [session.run(fetches, feeds) for feeds in many_feeds]


def differentiate_graph(path, y, x, feeds):
    with tf.Graph().as_default() as graph:
        if path.suffix == ".meta":
            v1.train.import_meta_graph(str(path))
        else:
            tf.import_graph_def(read_graph(path), name="")
        gradient = tf.gradients(graph.get_tensor_by_name(y), graph.get_tensor_by_name(x))[0]
        with v1.Session() as session:
            return session.run(gradient, feeds)


def compile_graph(path, y):
    imported = v1.wrap_function(lambda: tf.import_graph_def(read_graph(path), name=""), [])
    return tf.function(imported.prune([], y), jit_compile=True)().numpy()


def run_meta_graph(path, steps):
    """Each step is ("run", fetches, feeds), ("save", prefix), ("restore", prefix) or ("init",)."""
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(str(path))
        actions = {
            "init": lambda: session.run(v1.global_variables_initializer()),
            "run": session.run,
            "save": lambda prefix: saver.save(session, str(prefix), write_meta_graph=False),
            "restore": lambda prefix: saver.restore(session, str(prefix)),
        }
        return [actions[action](*arguments) for action, *arguments in steps]


def stream(path, batches):
    """Serve one batch after the other, through a session as TensorFlow Serving does."""
    with tf.Graph().as_default(), v1.Session() as session:
        meta = v1.saved_model.load(session, ["serve"], str(path))
        signature = meta.signature_def["serving_default"]
        ((source,), (result,)) = signature.inputs.values(), signature.outputs.values()
        return [session.run(result.name, {source.name: x}) for x in batches]


def fine_tune(path, x):
    """The signature's output, and the gradient of its sum for each variable."""
    loaded = tf.saved_model.load(path)
    signature = loaded.signatures["serving_default"]
    with tf.GradientTape() as tape:
        (y,) = signature(tf.constant(x)).values()
    return y.numpy(), [np.array(g) for g in tape.gradient(y, signature.variables)]


def call_functions(serialized_graph, calls):
    """Call a graph's library functions, each with one tensor and then some variables."""
    config = v1.ConfigProto()
    # Or Grappler would call the plain twin in place of the one that was asked for.
    config.graph_options.rewrite_options.implementation_selector = "OFF"
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(v1.GraphDef.FromString(serialized_graph))
        results = [
            tf.raw_ops.StatefulPartitionedCall(
                args=[x, *(tf.Variable(value).handle for value in variables)],
                Tout=[tf.float32] * 5,
                f=v1.NameAttrList(name=name),
            )
            for name, x, variables in calls
        ]
        session.run(v1.global_variables_initializer())
        return session.run(results)


def step_twice(path):
    loaded = tf.saved_model.load(path)
    return [loaded.step().numpy() for _ in range(2)]


def main():
    sys.modules["opdock"] = None
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, globals()[function](*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
