import keras
import pytest


@pytest.fixture(autouse=True)
def _no_random_initial_weights(monkeypatch):
    """Keras compiles a kernel for each shape that it draws, and the tests replace every weight anyway."""
    for kind in (keras.initializers.VarianceScaling, keras.initializers.Orthogonal):
        monkeypatch.setattr(kind, "__call__", keras.initializers.Zeros.__call__)
