"""Records two forms from the time of TensorFlow 1. As a program it takes FOLDER."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.models.keras_.architectures import L, keras


def recurrent(lstm, gru):
    return keras.Sequential([L.Input((4, 3)), L.Bidirectional(lstm(5, return_sequences=True)), gru(2)])


def arithmetic():
    x = L.Input((4, 3))
    return keras.Model(x, 3 - tf.nn.relu(L.Dense(3)(x / 2.5 - 1) * np.float32([1, 2, 3]) + x))


def record(model, twin, path):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) / 2 for weight in model.weights])
    model.save(f"{path}.h5")
    twin.load_weights(f"{path}.h5")
    np.savez(path, x=(x := np.float32(rng.normal(size=(3, 4, 3)))), output=twin.predict(x))


if __name__ == "__main__":
    # cuDNN's layers cannot run on a CPU, but Keras converts their weights for its own.
    old, folder = sys.modules[L.LSTM.__module__.rpartition(".")[0]], Path(sys.argv[1])
    record(recurrent(old.CuDNNLSTM, old.CuDNNGRU), recurrent(L.LSTM, L.GRU), folder / "CuDNNGRU")
    tf.compat.v1.disable_eager_execution()
    record(arithmetic(), arithmetic(), folder / "TensorFlowOpLayer")
