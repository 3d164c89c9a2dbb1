"""The importer against Keras in another interpreter, and on large networks. See docs/keras.md."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxcov
from tests.models.keras_.agreement import assert_agrees, assert_close
from tests.models.keras_.applications import APPLICATIONS
from tests.models.keras_.architectures import FURTHER, SMALL

PYTHON = os.environ.get("JAXCOV_TENSORFLOW_PYTHON")
NAMES = sorted((SMALL | FURTHER | APPLICATIONS).keys() - {"channels_first"})  # which TensorFlow runs on GPUs
pytestmark = pytest.mark.skipif(not PYTHON, reason="set JAXCOV_TENSORFLOW_PYTHON to a Python with TensorFlow")


def run(package, module, *arguments):
    done = subprocess.run(
        [PYTHON, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAXCOV_KERAS_PACKAGE": package, "KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
@pytest.mark.parametrize("name", NAMES)
def test_files_written_with_tensorflow_agree(package, name, tmp_path):
    run(package, "tests.models.keras_.recording", tmp_path, name)
    assert_agrees(tmp_path / name, deeply=name not in APPLICATIONS)


def test_cudnn_layers_and_graph_mode_operations_agree(tmp_path):
    run("tf_keras", "tests.slow.keras2_forms", tmp_path)
    for kind in ("CuDNNGRU", "TensorFlowOpLayer"):
        assert kind.encode() in (tmp_path / f"{kind}.h5").read_bytes()
        with np.load(tmp_path / f"{kind}.npz") as truth:
            assert_close(jaxcov.load_model(tmp_path / f"{kind}.h5")(truth["x"]), truth["output"])
