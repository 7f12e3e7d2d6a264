"""A program written for Keras 2 on a GPU. It prints its predictions for the files in its folder."""

import json
import os

import numpy as np
import tensorflow as tf
from keras.layers import CuDNNGRU
from tensorflow.compat.v1.keras.layers import CuDNNLSTM as V1CuDNNLSTM
from tensorflow.keras.layers import Bidirectional, CuDNNLSTM
from tensorflow.keras.models import Sequential, load_model, model_from_json

assert CuDNNLSTM is V1CuDNNLSTM is tf.compat.v1.keras.layers.CuDNNLSTM is tf.keras.layers.CuDNNLSTM
assert CuDNNGRU.__name__ == "CuDNNGRU"
assert CuDNNLSTM.__module__.startswith("tf_keras") == ("TF_USE_LEGACY_KERAS" in os.environ)
assert not hasattr(tf, "contrib")

built = Sequential([Bidirectional(CuDNNLSTM(2), input_shape=(5, 3))])
with open("model.json") as file:  # noqa: PTH123
    described = model_from_json(file.read())
for model in (built, described):
    model.load_weights("model.h5")
loaded = load_model("model.h5")

x = np.load("x.npy")
predictions = [model(x).numpy().tolist() for model in (built, described, loaded)]
losses = [float(loaded.train_on_batch(x, np.ones((2, 4)))[0]) for _ in range(2)]
print(json.dumps({"predictions": predictions, "losses": losses}), flush=True)

from tensorflow.contrib.cudnn_rnn import CudnnLSTM  # noqa: E402, F401
