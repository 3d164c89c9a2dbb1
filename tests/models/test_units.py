import keras
import numpy as np
import pytest
from keras import layers as L

import jaxcov
from tests.tiers import in_tiers


@pytest.mark.parametrize(
    ("leading", "raw"),
    in_tiers(
        [
            (lambda: [L.RandomFlip(), L.Resizing(6, 6), L.Rescaling(1 / 127.5, -1)], True),
            (lambda: [L.Rescaling([1 / 255] * 3), L.ZeroPadding2D()], True),
            (lambda: [L.Normalization(mean=[125, 123, 114], variance=[63**2] * 3)], True),
            (lambda: [L.Rescaling(1, -117)], True),
            (lambda: [L.Normalization(mean=0.45, variance=0.05)], False),
            (lambda: [L.Rescaling(2, -1)], False),
            (lambda: [L.AveragePooling2D(2), L.Flatten()], False),
            (lambda: [L.LayerNormalization()], False),
        ],
        quick=2,
    ),
)
def test_a_model_that_scales_grey_levels_gets_them_undivided(leading, raw, tmp_path):
    keras.Sequential([L.Input((8, 8, 3)), *leading(), L.Dense(2)]).save(tmp_path / "net.keras")
    jaxcov.measure(tmp_path / "net.keras", np.zeros((1, 8, 8, 3), np.uint8), out=tmp_path / "run")
    (model,) = jaxcov.load_run(tmp_path / "run").summary["models"]
    assert model["preprocessing"]["divide"] == (1 if raw else 255)
