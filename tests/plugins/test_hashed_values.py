"""A plug-in's hash changes with each value that it reads, and survives the journey to a worker."""

import pickle
import platform

import cloudpickle
import keras
import numpy as np
import pytest

import jaxcov
from jaxcov.core import plugins
from jaxcov.core.code_hash import CodeHash
from jaxcov.plugins.naming import resolve
from jaxcov.plugins.records import describe_plugins, recall_plugins

# Each defines G from the number V.
HOLDERS = {
    "namespace": "import types; G = types.SimpleNamespace(t=[V])",
    "arguments": "import argparse; G = argparse.Namespace(t={'a': V})",
    "series": "import pandas as pd; G = pd.Series([V, 1])",
    "frame": "import pandas as pd; G = pd.DataFrame({'a': [V, 1], 'b': ['x', 'y']})",
    "labels": "import pandas as pd; G = pd.Series([0], index=[V])",
    "deque": "import collections; G = collections.deque([V])",
    "slots": "class K:\n __slots__ = ('t',)\nG = K(); G.t = V",
    "named tuple": "import typing\nclass K(typing.NamedTuple):\n a: int\n def f(self): return V\nG = K(1)",
    "dataclass": "import dataclasses as d\n@d.dataclass(frozen=True)\nclass G:\n def __len__(self): return V",
    "dictionary": "class K(dict):\n def f(self): return V\nG = K()",
    "special method": "class K:\n def __getitem__(self, i): return V\nG = K()",
    "attribute": "def G(): return G.t\nG.t = V",
    "bound method": "G = {'a': V}.get",
    "getter": "import operator; G = operator.itemgetter(V)",
    "schedule": "import optax; G = optax.linear_schedule(V, 0, 10)",
    "jit": "import jax; G = jax.jit(lambda x: x * V)",
    "imported": "import jax.numpy as j, jax.nn as n; G = j.roll, j.maximum, j.float32, n.softmax, n.relu, V",
    "vmap": "import jax; G = jax.vmap(lambda x: x, in_axes=V)",
    "vjp": "import jax; G = jax.custom_vjp(lambda x: x); G.defvjp(lambda x: (x, 0), lambda r, g: (g * V,))",
    "nnx": "from flax import nnx; G = nnx.Linear(2, 2, rngs=nnx.Rngs(V))",
    "tensor": "import torch; G = torch.ones(2) * V",
    "torch": "import torch; torch.manual_seed(V); G = torch.nn.Sequential(torch.nn.Linear(2, 2))",
}


def define(source, value):
    scope = {"__name__": "__main__", "V": value}
    exec(f"{source}\ndef part(x): return G(x)", scope)
    return scope["part"]


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_hash_follows_a_value_wherever_it_is_held(holder):
    first, again, other = (define(HOLDERS[holder], value) for value in (1, 1, 2))
    own = CodeHash(first, "").sha256
    assert own == CodeHash(again, "").sha256 != CodeHash(other, "").sha256
    if holder != "vjp":  # which JAX cannot unpickle
        assert own == CodeHash(pickle.loads(cloudpickle.dumps(first)), "").sha256


def test_a_keras_model_counts_by_its_weights_whether_or_not_it_was_called():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    before = CodeHash(model, "").sha256
    model(np.ones((1, 2)))
    assert CodeHash(model, "").sha256 == before
    model.layers[0].bias.assign([1.0])
    assert CodeHash(model, "").sha256 != before


def test_a_run_finds_its_part_after_another_instance_took_the_name():
    class Lift(jaxcov.Mutation):
        by: float = 0.0

        def __call__(self, key, x):
            return x + self.by

    first, _ = (describe_plugins(resolve({"mutations": [Lift(by)]}), []) for by in (1.0, 2.0))
    recall_plugins({"plugins": first, "versions": {"python": platform.python_version()}})
    assert plugins.find_plugin("mutation", "lift").part.by == 1
