"""Trains a table that lives on two servers, and prints what it saw as JSON.

TensorFlow's servers listen on every interface, whatever address they are given. So this runs in a
network namespace of its own, where loopback is the only one. That also lets it count every byte.
"""

import fcntl
import json
import multiprocessing
import socket
import struct
import sys

import numpy as np
import psutil
import tensorflow as tf

import opdock
import opdock_tpu_embedding as tpu

# Nothing else lives in the namespace, so these ports are free.
CLUSTER = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}
ROWS, DIMENSION, BATCH = 100_001, 32, 64
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
CONFIG = f"""
    table_descriptor {{
      name: "items" vocabulary_size: {ROWS} dimension: {DIMENSION}
      optimization_parameters {{ learning_rate {{ constant: 0.5 }} momentum {{ momentum: 0.5 }} }}
    }}
    feature_descriptor {{ input_shape: {BATCH} }}
    mode: TRAINING num_hosts: 2 num_tensor_cores: 1 sharding_strategy: MOD
"""


def serve(task):
    server = tf.distribute.Server(CLUSTER, job_name="worker", task_index=task)
    multiprocessing.parent_process().join()  # Ends when the parent does, however it dies.
    return server


def train(servers):
    from google.protobuf import text_format

    from opdock_tpu_embedding._tf_private import TPUEmbeddingConfiguration

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(CLUSTER))
    config = text_format.Parse(CONFIG, TPUEmbeddingConfiguration())
    rng = np.random.default_rng(0)
    table = rng.standard_normal((ROWS, DIMENSION), np.float32)
    momenta = np.zeros_like(table)
    tpu.ConfigureTPUEmbedding(config=config).call()
    shards = [{"table_name": "items", "num_shards": 2, "shard_id": shard} for shard in range(2)]
    for shard, attrs in enumerate(shards):
        load = tpu.LoadTPUEmbeddingMomentumParameters(**attrs)
        load.target_device_name(f"/job:worker/task:{shard}/device:CPU:0").call(
            parameters=table[shard::2], momenta=momenta[shard::2]
        )

    def step(ids):
        tpu.EnqueueTPUEmbeddingIntegerBatch().call(batch=[ids], mode_override="train")
        outputs = tpu.RecvTPUEmbeddingActivations(config=config, num_outputs=1).call().outputs
        tpu.SendTPUEmbeddingGradients(config=config).call(inputs=outputs, learning_rates=[])
        return outputs[0]

    errors, step_bytes, traced = [], [], tf.function(step)
    for run in (step, step, traced, traced):
        ids = rng.choice(100, BATCH, replace=False).astype(np.int32) * 999
        before = bytes_sent()
        errors.append(np.abs(run(tf.constant(ids)).numpy() - table[ids]).max())
        step_bytes.append(bytes_sent() - before)
        momenta[ids] = 0.5 * momenta[ids] + table[ids]
        table[ids] -= 0.5 * momenta[ids]
    before = bytes_sent()
    for shard, attrs in enumerate(shards):
        retrieved = tpu.RetrieveTPUEmbeddingMomentumParameters(**attrs).call()
        errors.append(np.abs(np.subtract(retrieved, [table[shard::2], momenta[shard::2]])).max())
    return {
        "devices": [tpu.shard_variables("items", shard)["momenta"].device for shard in range(2)],
        "error": float(max(errors)),
        "step_bytes": max(step_bytes),
        "batch_bytes": BATCH * DIMENSION * 4,
        "retrieve_bytes": bytes_sent() - before,
        "table_bytes": table.nbytes,
        **lose_a_shard(servers[1], config, shards),
    }


def lose_a_shard(server, config, shards):
    """Kills the second shard's server between a Recv and its Send, then goes on without it."""

    def enqueue():
        ids = np.arange(BATCH, dtype=np.int32)
        tpu.EnqueueTPUEmbeddingIntegerBatch().call(batch=[ids], mode_override="train")

    def first_row():
        return tpu.RetrieveTPUEmbeddingMomentumParameters(**shards[0]).call().parameters[0].numpy()

    seen = {}
    receive = tpu.RecvTPUEmbeddingActivations(config=config, num_outputs=1)
    send = tpu.SendTPUEmbeddingGradients(config=config)
    gradients, before = [np.ones((BATCH, DIMENSION), np.float32)], first_row()
    enqueue()
    receive.call()
    server.kill()
    server.join()
    try:
        send.call(inputs=gradients, learning_rates=[])
    except tf.errors.OpError as error:
        seen["failure"] = error.message
    seen["survivor_changed"] = bool((first_row() != before).all())
    try:
        enqueue()
    except opdock.NotReadyError as error:
        seen["refusal"] = str(error)

    tpu.place_shards(["/job:worker/task:0"])
    for shard, attrs in enumerate(shards):
        zeros = np.zeros(((ROWS + 1 - shard) // 2, DIMENSION), np.float32)
        tpu.LoadTPUEmbeddingMomentumParameters(**attrs).call(parameters=zeros, momenta=zeros)
    enqueue()
    receive.call()
    send.call(inputs=gradients, learning_rates=[])
    return {**seen, "after_reload": float(first_row()[0])}


def bytes_sent():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main():
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    # Forked before TensorFlow's runtime starts, so that the servers need not import it again.
    forking = multiprocessing.get_context("fork")
    servers = [forking.Process(target=serve, args=(task,)) for task in range(2)]
    for server in servers:
        server.start()
    try:
        print(json.dumps(train(servers)), flush=True)
    finally:
        for server in servers:
            server.kill()
            server.join()


if __name__ == "__main__":
    if any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo"):
        sys.exit("run this under `unshare --user --map-root-user --net`")
    main()
