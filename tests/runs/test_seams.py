"""Where importers, readers and jobs meet."""

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.importers.loading import list_specs
from tests.toys import echo_model, random_params

CONV = ops.Conv((3, 3), (1, 1), ((1, 1), (1, 1)), 16, (1, 1), bias=False)
NETS = """
import torch


class Positions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.out((x + torch.arange(x.shape[1])[:, None]).mean(1))


NET = Positions()
"""


def drawn(net):
    return jaxcov.Model(graph := net.graph(), random_params(graph, np.random.default_rng(0)))


@pytest.mark.integration
@pytest.mark.parametrize("normalised", [False, True])
def test_rounding_wakes_no_dead_neuron_on_sparse_inputs(normalised):
    net, x = GraphBuilder((16, 16, 16)), np.zeros((8, 16, 16, 16), np.float32)
    net.add("conv", CONV)
    if normalised:
        net.add("norm", ops.BatchNorm(center=False))
    net.add("relu", ops.Activate(), activation="relu")
    model, x[:, 5, 6] = drawn(net), 1
    model.params["conv"]["kernel"] = -np.abs(model.params["conv"]["kernel"])
    if normalised:
        model.params["norm"] |= {"gamma": np.ones(16, np.float32), "moving_mean": np.zeros(16, np.float32)}
    assert [each.covered for each in jaxcov.measure(model, x, ["nc_raw", "nc"], layers="relu")] == [0, 0]


def test_the_least_neuron_of_a_pooled_layer_scales_to_zero():
    net = GraphBuilder((7, 6, 3))
    net.add("conv", CONV), net.add("pool", ops.GlobalPool("mean"))
    model, x = drawn(net), np.random.default_rng(0).random((24, 7, 6, 3), np.float32)
    scores = jaxcov.prioritize(model, x, "nc", layers="pool").scores["nc"]
    assert scores.tolist() == [15] * len(x)


def test_a_profile_is_read_by_its_column_names(tmp_path):
    (tmp_path / "ab.csv").write_text("a,b\n0.5,10.5\n1.5,11.5\n")
    (tmp_path / "ba.csv").write_text("b,a\n10.5,0.5\n11.5,1.5\n")
    model, data, other = echo_model(2), tmp_path / "ab.csv", tmp_path / "ba.csv"
    named = model.changed(features=("a", "b"))
    assert jaxcov.measure(named, data, "nbc", profile=other)[0].covered == 0
    with pytest.raises(InputError, match="the model does not say which it takes"):
        jaxcov.measure(model, data, "nbc", profile=other)
    with pytest.raises(InputError, match="made with 'b' where the data has 'a'"):
        jaxcov.measure(model, data, "nbc", profile=jaxcov.profile(model, other))


def test_a_profile_refuses_another_operation_under_the_same_name():
    def pooled(kind):
        net = GraphBuilder((2, 2, 3))
        net.add("pool", kind((2, 2), (2, 2), ((0, 0), (0, 0))))
        return drawn(net)

    x = np.random.default_rng(0).random((4, 2, 2, 3))
    with pytest.raises(InputError, match="another model"):
        jaxcov.measure(pooled(ops.MaxPool), x, "nbc", profile=jaxcov.profile(pooled(ops.AveragePool), x))


@pytest.mark.integration
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_sequence_is_standardised_by_channel(channels_first):
    net = GraphBuilder((3, 3))
    if channels_first:
        net.add("moved", ops.Transpose((1, 0)))
    net.add("pool", ops.GlobalPool("mean"))
    profile = jaxcov.profile(drawn(net), np.ones((2, 3, 3)), mean=(1, 2, 5), std=(1, 1, 2))
    assert profile.ranges["pool"].high == pytest.approx([0, -1, -2])


def test_a_module_with_its_parts_is_one_model():
    x = np.zeros((1, 2))
    assert [len(list_specs(each)) for each in (("m", x), ("m", {}), ("a", "b"), [("m", x), "b"])] == [
        1,
        1,
        2,
        2,
    ]


@pytest.mark.integration
def test_a_module_takes_a_profile_of_another_length(cli, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (tmp_path / "seam_nets.py").write_text(NETS)
    monkeypatch.syspath_prepend(tmp_path)
    net, x = __import__("seam_nets").NET, np.random.default_rng(0).random((4, 7, 3), np.float32)
    short = x[:, :5]
    (result,) = jaxcov.measure("seam_nets:NET", x, "nbc", profile=short, out=tmp_path / "a")
    for profile in (short, jaxcov.profile(net, short)):
        assert jaxcov.measure(net, x, "nbc", profile=profile) == [result]
    assert cli("coverage", f"--flagfile={tmp_path / 'a/flags.txt'}", f"--out={tmp_path / 'b'}")[0] == 0
    assert jaxcov.load_run(tmp_path / "b").summary["coverage"][0]["covered"] == result.covered
