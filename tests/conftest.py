import json
import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np
import pytest

import jaxcov
from experiments.assets import ASSETS
from jaxcov.backends.compiling import make_room
from jaxcov.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """Commands neither read nor fill the user's cache."""
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="module", autouse=True)
def _room_for_kernels():
    make_room()


@pytest.fixture(scope="session")
def assets():
    if not ASSETS.is_dir():
        pytest.skip(f"no public data or models at {ASSETS}; set JAXCOV_ASSETS")
    return ASSETS


@pytest.fixture(scope="session")
def reference(assets):
    return lambda name: json.loads((assets / "reference" / f"{name}.json").read_text())


@pytest.fixture(scope="session")
def mnist(assets):
    with np.load(assets / "data/mnist.npz") as file:
        return file["x_test"], file["y_test"]


@pytest.fixture(scope="session")
def digit_models(tmp_path_factory):
    """Files of two small networks trained on the digits."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("lenet1", "lenet4"):
        jaxcov.train(name, "digits", epochs=12, learning_rate=5e-3, out=folder / f"{name}.safetensors")
    return [folder / "lenet1.safetensors", folder / "lenet4.safetensors"]


@pytest.fixture(scope="session")
def digits():
    return jaxcov.load_data("digits")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, output and errors."""

    def run(*argv):
        status = main([str(argument) for argument in argv])
        return status, *capsys.readouterr()

    return run
