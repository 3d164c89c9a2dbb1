import importlib
import re
import sys

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError

NETS = """
import flax.linen as nn
import numpy as np
from flax import nnx

KERNEL = np.float32([[1, 0, -1], [0, 1, -1]])


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.softmax(nn.Dense(3, use_bias=False, name="scores")(x))


def linen():
    return Net(), {"scores": {"kernel": KERNEL}}, np.zeros((1, 2))


def without_example():
    layer = nnx.Linear(2, 3, use_bias=False, kernel_init=lambda *_: KERNEL, rngs=nnx.Rngs(0))
    return nnx.Sequential(layer, lambda x: nnx.softmax(x + 0 * x**3))


def broken():
    raise KeyError("checkpoint")


def leaves():
    raise SystemExit(0)


def nothing():
    pass


made = linen()
"""
X = np.float32([[1, -1], [-2, 1]])


@pytest.fixture(autouse=True)
def _package(tmp_path, monkeypatch):
    """The user's package, in the working folder."""
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/nets.py").write_text(NETS)
    np.save(tmp_path / "x.npy", X)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    importlib.invalidate_caches()
    yield
    for name in ("mine", "mine.nets"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["linen", "made"])
def test_a_module_is_found_by_name(name):
    model = jaxcov.load_model(f"mine.nets:{name}")
    np.testing.assert_allclose(model.logits(X), [[1, -1, 0], [-2, 1, 1]])


def test_inspect_lists_the_users_names(cli):
    status, out, _ = cli("inspect", "--model=mine.nets:linen")
    assert status == 0
    assert re.search(r"scores +Dense +3 +6 +3", out)


@pytest.mark.parametrize(("name", "layer"), [("linen", "scores"), ("without_example", "layers/0")])
def test_coverage_worked_by_hand(cli, name, layer):
    np.save("first.npy", X[:1])
    for data, covered in (("first.npy", 1), ("x.npy", 3)):
        status, out, err = cli(
            "coverage", f"--model=mine.nets:{name}", f"--data={data}", "--criterion=nc_raw:t=0.5"
        )
        assert status == 0, err
        assert re.search(rf"{layer} +{covered}/3", out)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mine.absent:linen", "No module named 'mine.absent'"),
        ("mine.nets:absent", "no attribute 'absent'"),
        ("mine.nets:broken", "KeyError: 'checkpoint'"),
        ("mine.nets:leaves", "SystemExit"),
        ("mine.nets:nothing", "got a NoneType"),
        ("mine.nets:Net", "holds no weights"),
        ("mine.nets:without_example", "give an example"),
    ],
)
def test_faults_are_named(spec, message):
    with pytest.raises(InputError, match=message):
        jaxcov.load_model(spec)
