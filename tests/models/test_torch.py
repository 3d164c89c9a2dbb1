"""PyTorch modules, against PyTorch: outputs, gradients, and what forward hooks see."""

import collections
import copy
import sys
import types

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jaxcov
from jaxcov import InputError
from jaxcov.graph.module import GraphModule
from jaxcov.graph.ops import Recurrent
from jaxcov.importers.torch.exporting import open_torch
from tests.models.onnx_graphs import (
    as_graph_input,
    assert_close,
    assert_survives_saving,
    layer_values,
    lowered_with_gradient,
    normal,
)
from tests.models.torch_nets import NETS, VOCABULARY, Lambda, make
from tests.tiers import in_tiers


def hooked(module, x):
    """What each call of a leaf module gives."""
    module, seen, counts = copy.deepcopy(module), {}, collections.Counter()
    for name, layer in module.named_modules():

        def keep(layer, inputs, y, name=name):
            counts[name] += 1
            y = y[0] if isinstance(y, tuple) else y
            y = y if getattr(layer, "batch_first", True) else y.transpose(0, 1)
            seen[name + f"#{counts[name]}" * (counts[name] > 1)] = y.detach().clone().numpy()

        if isinstance(layer, nn.MultiheadAttention) or not list(layer.children()):
            layer.register_forward_hook(keep)
    module(x)
    return seen


@pytest.mark.parametrize("name", in_tiers(NETS, quick=3))
def test_outputs_layers_gradients_and_saving(tmp_path, name):
    module, x = make(name)
    model, values = jaxcov.load_model(module, x[:1]), hooked(module, x)
    values.pop("places", None)  # an embedding of positions is a constant
    assert {node.name for node in model.graph.nodes if not node.inner} == values.keys()
    ours = layer_values(model, x)
    for layer, value in values.items():
        maps = value.ndim == 4 or layer == "conv"
        value = np.moveaxis(value, 1, -1) if maps else value
        assert ours[layer].shape[-1] == value.shape[-1], layer
        assert_close(ours[layer].reshape(value.shape), value)
    y = module(x.requires_grad_(x.is_floating_point()))
    assert_close(model(x.detach().numpy()), y.detach().numpy())
    weights = normal(*y.shape)
    lowered, slope = lowered_with_gradient(model, x.detach(), weights)
    assert_close(lowered.reshape(y.shape), y.detach().numpy())
    if x.is_floating_point():
        assert_close(slope, torch.autograd.grad(y, x, torch.from_numpy(weights))[0].numpy())
    assert model.graph.vocabulary == (None if x.is_floating_point() else VOCABULARY)
    assert_survives_saving(model, tmp_path)


def test_recurrent_layers_are_not_unrolled():
    module = Lambda(lambda m, x: m.rnn(x)[1][-1], rnn=nn.RNN(2, 3, 2, batch_first=True))
    graph = jaxcov.load_model(module, np.zeros((1, 50, 2))).graph
    assert sum(isinstance(node.op, Recurrent) for node in graph.nodes) == 2
    assert len(graph.nodes) < 12


@pytest.mark.parametrize("with_example", [True, False])
def test_a_module_that_takes_steps_first(with_example):
    module, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    builder = open_torch(module, x if with_example else None)
    model = jaxcov.Model(*builder.for_data((5, 3)))
    assert_close(model(x.numpy().swapaxes(0, 1)), module(x)[0].detach().numpy().swapaxes(0, 1))


def test_packed_sequences():
    def forward(m, x):
        packed = pack_padded_sequence(m.embed(x), (x != 0).sum(1).cpu(), True, enforce_sorted=False)
        steps, (last, _) = m.rnn(packed)
        return torch.cat([*last, pad_packed_sequence(steps, True)[0].sum(1)], 1)

    module = Lambda(
        forward, embed=nn.Embedding(9, 3), rnn=nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    )
    x = torch.tensor([[1, 2, 0, 0, 0], [3, 4, 5, 6, 7], [8, 0, 0, 0, 0]])
    model = jaxcov.load_model(module, x)
    assert model.graph.neurons() == {"embed": 3, "rnn": 8}
    assert_close(model(x.numpy()), module(x).detach().numpy())


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_module():
    module, x = make("lenet")
    assert_close(jaxcov.load_model(torch.jit.script(module), x)(x.numpy()), module(x).detach().numpy())


def test_the_module_is_left_as_it_was(capfd, recwarn):
    module, x = make("lenet")
    expected = module(x).detach().numpy()
    for each in (module, copy.deepcopy(module).double()):
        each.train()[1].eval()
        flags, state = [m.training for m in each.modules()], copy.deepcopy(each.state_dict())
        random = torch.get_rng_state()
        model = jaxcov.load_model(each, x.numpy().astype(np.float64))
        assert [m.training for m in each.modules()] == flags
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in each.modules())
        assert torch.equal(torch.get_rng_state(), random)
        torch.testing.assert_close(each.state_dict(), state, rtol=0, atol=0)
        each[0].bias.data.zero_()  # the model holds a copy
        assert_close(model(x.numpy()), expected)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


@pytest.mark.parametrize(
    ("module", "stored", "taken"),
    [
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()), (6, 6), (1, 6, 6)),
        (nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten()), (6, 7, 3), (3, 6, 7)),
        (nn.Sequential(nn.Flatten(), nn.Linear(126, 2)), (6, 7, 3), (3, 6, 7)),
        (nn.Linear(36, 2), (6, 6, 1), (36,)),
        (nn.Sequential(nn.Embedding(9, 2), nn.Flatten()), (5,), (5,)),
    ],
)
def test_without_an_example_the_data_tells_the_shape(module, stored, taken):
    assert open_torch(module, None).for_data(stored)[0].source_shape == taken


def test_a_function_that_returns_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_torch_nets.py").write_text(
        "from torch import nn\n"
        "def small(): return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Linear(108, 10))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert jaxcov.load_model("my_torch_nets:small", np.zeros((1, 8, 8))).graph.neurons() == {"0": 3, "2": 10}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: {"loss": None, "hidden": -y, "logits": y},
        lambda y: types.SimpleNamespace(logits=y),
        lambda y: (y.argmax(1), None, y),
    ],
)
def test_the_logits_or_the_only_scores_are_the_output(wrap):
    module, x = Lambda(lambda m, x: wrap(m.fc(x)), fc=nn.Linear(3, 2)), torch.randn(2, 3)
    assert_close(jaxcov.load_model(module, x)(x.numpy()), module.fc(x).detach().numpy())


@pytest.mark.parametrize("batch", [1, 4])
def test_code_with_its_batch_size_written_in(batch):
    module, x = Lambda(lambda m, x: m.fc(x.view(batch, 6)), fc=nn.Linear(6, 2)), torch.randn(5, 2, 3)
    assert_close(jaxcov.load_model(module, x[:batch])(x.numpy()), module.fc(x.flatten(1)).detach().numpy())


def test_a_shared_module_has_one_set_of_weights_and_buffers_are_not_trained():
    module = Lambda(
        lambda m, x: m.fc(m.fc(x * m.gain) - m.offset),
        fc=nn.Linear(3, 3),
        gain=nn.Parameter(torch.rand(3)),
        offset=nn.Buffer(torch.rand(3)),
    )
    model = jaxcov.load_model(module, x := normal(2, 3))
    total = jax.grad(
        lambda w: GraphModule(model.graph).apply({"params": w}, as_graph_input(model, x)).output.sum()
    )
    slopes = total(model.params)
    module(torch.from_numpy(x)).sum().backward()
    assert slopes.keys() == {"fc", "Mul/perchannel", "Sub/perchannel"}
    assert_close(slopes["fc"]["kernel"], module.fc.weight.grad.T)
    assert_close(slopes["Mul/perchannel"]["value"], module.gain.grad)
    assert not slopes["Sub/perchannel"]["value"].any()


@pytest.mark.integration
def test_the_dynamo_exporter_takes_over_where_tracing_fails():
    module, x = nn.Sequential(nn.Conv2d(1, 2, 2), nn.AdaptiveAvgPool2d(3), nn.ReLU()), torch.randn(2, 1, 6, 8)
    model = jaxcov.load_model(module, x)
    assert model.graph.neurons() == {"0": 2, "1": 2, "2": 2}
    assert_close(model(x.numpy()), module(x).detach().numpy())


def refusal(module, *shape):
    with pytest.raises(InputError) as caught:
        jaxcov.load_model(module, normal(2, *shape))
    return str(caught.value)


def test_all_unsupported_layers_are_named_at_once():
    odd = nn.Sequential(Lambda(lambda m, x: torch.lgamma(x)), nn.MaxPool2d(2, dilation=2))
    parts = {"odd": odd, "fine": nn.ReLU(), "last": nn.Upsample(5, mode="bicubic")}
    lines = refusal(nn.Sequential(collections.OrderedDict(parts)), 1, 6, 6).splitlines()[1:-1]
    assert [line.split("'")[1].partition("/")[0] for line in lines] == ["odd.0", "odd.1", "last"]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: x if x.abs().max() < 100 else -x, "the code of '1' reads values"),
        (lambda m, x: x - x.mean(0), "'1/ReduceMean' (ReduceMean): it mixes the inputs"),
        (lambda m, x: x.view(-1, 7), "fails on an input of shape (3,)"),
        (lambda m, x: None, "gives no tensor"),
    ],
)
def test_modules_that_a_graph_cannot_follow(function, cause):
    assert cause in refusal(nn.Sequential(nn.Linear(3, 3), Lambda(function)), 3)


def test_an_export_that_differs_from_the_module_is_refused():
    assert "differ from its own" in refusal(Lambda(lambda m, x: x * (2 + torch.onnx.is_in_onnx_export())), 3)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "jaxcov[torch]" in refusal(nn.ReLU(), 3)
