"""Saves a Keras model in every form, with what Keras computes. As a program it takes FOLDER NAME..."""

import json
import sys
from pathlib import Path

import numpy as np

from tests.models.keras_.applications import APPLICATIONS
from tests.models.keras_.architectures import FURTHER, KERAS_3, SMALL, keras, randomised


def examples(model):
    """Sequences have padding at their start, in their middle, at their end, and nowhere."""
    rng, shape = np.random.default_rng(1), (4, *model.input_shape[1:])
    tokens = "int" in str(model.inputs[0].dtype)
    x = np.int32(rng.integers(1, 9, shape)) if tokens else np.float32(rng.normal(size=shape) * 2)
    if any(isinstance(layer, keras.layers.Masking | keras.layers.Embedding) for layer in model.layers):
        x[0, :2], x[1, 3], x[2, -3:] = 0, 0, 0
    return x


def record(name, folder):
    model = APPLICATIONS[name]() if name in APPLICATIONS else randomised((SMALL | FURTHER)[name]())
    folder.mkdir(exist_ok=True)
    model.save_weights(str(folder / "model.weights.h5"))
    text, stated = model.to_json(), {"keras_version": keras.version()} if KERAS_3 else {}
    (folder / "model.json").write_text(json.dumps(json.loads(text) | stated))
    for form in ("model.keras", "model.h5"):
        if KERAS_3 or form == "model.h5" or "__ellipsis__" not in text:  # which Keras 2 cannot zip
            model.save(str(folder / form))
    inner = keras.Model | keras.layers.InputLayer
    layers = [each for each in model.layers if not isinstance(each, inner) and len(each._inbound_nodes) == 1]
    outputs = {
        each.name: each.output
        for each in layers
        if not isinstance(each.output, list | tuple)
        and not isinstance(getattr(each, "layer", 0), keras.Model)
    }
    probe, x = keras.Model(model.inputs[0], outputs | {"output": model.outputs[0]}), examples(model)
    np.savez(folder / "truth.npz", x=x, **probe.predict_on_batch(x))


if __name__ == "__main__":
    for each in sys.argv[2:]:
        keras.backend.clear_session()
        record(each, Path(sys.argv[1]) / each)
