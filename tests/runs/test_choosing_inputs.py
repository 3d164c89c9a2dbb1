"""Which input a search changes if `--vary` is not given."""

import numpy as np
import pytest

from jaxcov import InputError, Model
from jaxcov.core.inputs import BOOLEAN, FLOAT, INTEGER, Input
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, GraphBuilder
from jaxcov.graph.module import initial_params
from jaxcov.graph.ops.tensor import Apply
from jaxcov.planning.inputs import load_inputs

RNG = np.random.default_rng(0)
SIGNAL, FLAGS = RNG.normal(size=(30, 6)).astype(np.float32), RNG.integers(2, size=(30, 6))


def gate(net, mask):
    net.add("both", Apply("multiply"), INPUT, mask)


def shift(net, mask):
    net.add("both", Apply("add"), INPUT, mask)


def read_alone(net, mask):
    net.add(
        "both", Apply("multiply"), INPUT, net.add("seen", ops.Dense(6), net.add("flat", ops.Reshape(), mask))
    )


def put_beside(net, mask):
    net.add("both", ops.Concatenate(), INPUT, mask)


def load(use, mask, dtype, **settings):
    net = GraphBuilder((6,), (Input("signal", (6,)), Input("mask", (6,), dtype)))
    use(net, net.source("mask"))
    net.add("scores", ops.Dense(3), activation="softmax")
    model = Model(graph := net.graph(), initial_params(graph, 0))
    return load_inputs(model, {"signal": SIGNAL, "mask": mask.astype(dtype)}, None, settings)


@pytest.mark.parametrize(
    ("use", "mask", "dtype"),
    [
        (gate, FLAGS, FLOAT),
        (shift, FLAGS * -1e9, FLOAT),
        (read_alone, FLAGS, BOOLEAN),
        (put_beside, FLAGS, INTEGER),
    ],
)
def test_a_mask_is_held_fixed(use, mask, dtype):
    inputs = load(use, mask, dtype)
    inputs.require_varied()
    assert inputs.settings["vary"] == ("signal",) and list(inputs.data.fixed) == ["mask"]


@pytest.mark.parametrize(("use", "mask"), [(read_alone, FLAGS), (put_beside, FLAGS), (gate, SIGNAL**2)])
def test_a_name_alone_does_not_decide(use, mask):
    inputs = load(use, mask, FLOAT)
    assert "vary" not in inputs.settings
    with pytest.raises(InputError, match="may change any of 'signal', 'mask' of model; say which with vary="):
        inputs.require_varied()
    chosen = load(use, mask, FLOAT, vary="mask")
    chosen.require_varied()
    assert list(chosen.data.fixed) == ["signal"]


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [int, np.float32])
def test_the_attention_mask_of_a_torch_module_needs_no_flag(dtype):
    torch = pytest.importorskip("torch")

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3)
            self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, input_ids, attention_mask):
            h, weights = self.table(input_ids), attention_mask[..., None]
            h = self.attention(h, h, h, key_padding_mask=attention_mask == 0, need_weights=False)[0]
            return self.out((h * weights).sum(1) / weights.sum(1))

    mask = np.arange(6) < RNG.integers(2, 7, (30, 1))
    data = {"input_ids": RNG.integers(1, 9, (30, 6)) * mask, "attention_mask": mask.astype(dtype)}
    inputs = load_inputs(Encoder().eval(), data, None, {"task": "classes", "padding": 0})
    assert inputs.settings["vary"] == ("input_ids",)
