"""Ends while nodes run, wait and are queued: in a pipeline, in daemon threads and in a Recv."""

import sys
import threading

# isort: off
# A module of opdock's is the first to import TensorFlow, and is half imported meanwhile.
import opdock_cudnn.kernels  # noqa: F401
import tensorflow as tf
from models import X, in_function, load_table, receive, rnn

many = tf.function(lambda x: [rnn(x + shift) for shift in range(16)], autograph=False)
running = threading.Barrier(3)


def for_ever(call):
    call(tf.constant(X))
    running.wait()
    while True:
        call(tf.constant(X))


load_table()
threading.Thread(target=in_function, args=[receive], daemon=True).start()
for call in (many, rnn):
    threading.Thread(target=for_ever, args=[call], daemon=True).start()
running.wait()
batches = iter(tf.data.Dataset.from_tensors(X).repeat().map(rnn, 4).prefetch(64))
next(batches)
sys.exit(5)
