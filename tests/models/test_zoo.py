import pytest

from jaxcov import InputError
from jaxcov.graph.zoo.feedforward import ZOO


@pytest.mark.parametrize(
    ("name", "neurons"),
    {
        "lenet1": 52,
        "lenet4": 148,
        "lenet5": 268,
        "pdf1": 404,
        "pdf2": 604,
        "pdf3": 804,
        "drebin1": 404,
        "drebin2": 104,
        "drebin3": 214,
        "dave_orig": 1560,
        "dave_norminit": 1560,
        "dave_dropout": 844,
        "vgg16": 2 * 64 + 2 * 128 + 3 * 256 + 6 * 512 + (64 + 128 + 256 + 2 * 512) + 2 * 4096 + 1000,
    }.items(),
)
def test_neuron_counts(name, neurons):
    assert sum(ZOO[name].graph().neurons().values()) == neurons


@pytest.mark.parametrize(
    ("name", "weights"), [("vgg16", 138_357_544), ("vgg19", 143_667_240), ("resnet50", 25_636_712)]
)
def test_weight_counts_are_those_of_keras(name, weights):
    assert ZOO[name].graph().size == weights


def test_flattened_widths_of_the_dave_networks():
    assert ZOO["dave_orig"].graph().shapes["flatten"] == (1600,)
    assert ZOO["dave_dropout"].graph().shapes["flatten"] == (6400,)


def test_layers_are_chosen_by_regular_expression():
    graph = ZOO["dave_dropout"].graph()
    assert graph.neurons("fc|dropout", "[23]$") == {"fc1": 500, "dropout_1": 500}
    with pytest.raises(InputError, match="leave no layer of: block1_conv1"):
        graph.neurons("lstm")
    with pytest.raises(InputError, match="not a regular expression"):
        graph.neurons("(")
