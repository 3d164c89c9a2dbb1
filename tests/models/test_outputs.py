"""Networks with several outputs: which one is tested, and when the user is asked."""

import collections
import dataclasses

import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxcov
from jaxcov import InputError
from jaxcov.binding.pairing import load_paired
from jaxcov.importers.outputs import OutputOptions
from tests.models.onnx_graphs import assert_close, normal, write
from tests.models.torch_nets import Lambda

X = normal(30, 4)
CLASSES = np.arange(30) % 3

Pair = collections.namedtuple("Pair", "features scores")


@dataclasses.dataclass
class Record:
    features: torch.Tensor
    scores: torch.Tensor


def headed(wrap=lambda *parts: parts, width=8):
    """Returns `wrap` of its features and of its three scores."""
    return Lambda(
        lambda m, x: wrap(hidden := m.body(x).relu(), m.head(hidden)),
        body=nn.Linear(4, width),
        head=nn.Linear(width, 3),
    )


def scores(module):
    return module.head(module.body(torch.from_numpy(X)).relu()).detach().numpy()


def paired(spec, labels=None, x=X, **settings):
    return load_paired([spec], x, labels, {}, settings)[0][0]


@pytest.fixture
def three_heads(tmp_path):
    text = """(float[N,4] x) => (float[N,8] features, float[N,3] scores, float[N,1] price) {
        features = MatMul(x, a) scores = MatMul(features, b) price = MatMul(features, c) }"""
    return write(tmp_path, text, a=(4, 8), b=(8, 3), c=(8, 1))


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda *parts: list(parts), "1"),
        (lambda hidden, y: (None, (hidden, y)), "1.1"),
        (lambda hidden, y: {"features": hidden, "scores": y}, "scores"),
        (Pair, "scores"),
        (Record, "scores"),
    ],
)
def test_the_labels_choose_among_a_modules_outputs(wrap, name):
    model = paired(module := headed(wrap), CLASSES)
    assert model.output == name
    assert_close(model(X), scores(module))


def test_without_labels_the_outputs_are_listed():
    with pytest.raises(InputError, match=r"features \(shape 8\), scores \(shape 3\).*output="):
        jaxcov.load_model(headed(Pair), X)


@pytest.mark.parametrize("output", ["scores", 1, "1"])
def test_an_output_is_chosen_by_name_or_position(three_heads, output):
    model = jaxcov.load_model(three_heads, output=output)
    assert (model.output, model(X).shape) == ("scores", (30, 3))


@pytest.mark.parametrize(
    ("labels", "settings", "name"),
    [
        (CLASSES, {}, "scores"),
        (np.eye(3)[CLASSES], {}, "scores"),
        (CLASSES, {"rows": "0:2"}, "scores"),
        (CLASSES, {"output": "features"}, "features"),
        (CLASSES, {"task": "regression"}, "price"),
        (CLASSES % 2, {}, "price"),
        (X[:, 0], {}, "price"),
        (CLASSES * 500, {}, "price"),
        (normal(30, 8), {}, "features"),
        (None, {"output": "first"}, "features"),
    ],
)
def test_labels_that_fit_one_output(three_heads, labels, settings, name):
    assert paired(three_heads, labels, **settings).output == name


def test_an_output_that_cannot_be_read_is_no_obstacle_to_another(tmp_path):
    text = "(float[N,4] x) => (float[N,4] odd, float[N,3] y) { odd = custom.Unknown(x)  y = MatMul(x, w) }"
    assert paired(write(tmp_path, text, w=(4, 3)), CLASSES).output == "y"


def test_labels_that_leave_two_readings():
    with pytest.raises(InputError, match="labels fit several"):
        paired(headed(width=3), CLASSES)
    with pytest.raises(InputError, match="labels fit several"):  # either may have classes that do not occur
        paired(headed(), CLASSES % 2)


def test_a_choice_that_would_have_no_effect_is_refused(three_heads):
    with pytest.raises(InputError, match=r"no output of net, which gives features \(shape 8\)"):
        jaxcov.load_model(three_heads, output="score")
    with pytest.raises(InputError, match="loaded with its output scores"):
        paired(jaxcov.load_model(three_heads, output=1), output="price")
    with pytest.raises(InputError, match="has one"):
        jaxcov.load_model("lenet1", output="runs/first")
    assert jaxcov.load_model("lenet1", output="first").output is None


def test_each_model_of_a_job_repeats_its_choice(three_heads):
    specs = [three_heads, headed(), nn.Linear(4, 3)]
    options = OutputOptions.of(load_paired(specs, X, CLASSES, {}, {})[0])
    assert options.output == "scores,1,"
    assert [model.output for model in load_paired(specs, X, None, {}, options.given())[0]] == [
        "scores",
        "1",
        None,
    ]


def test_logits_beside_their_softmax_are_one_answer():
    module = headed(lambda _, y: (y, y.softmax(1)))
    assert_close(jaxcov.load_model(module, X).logits(X), scores(module))


def test_states_and_losses_need_no_question(tmp_path):
    def forward(m, x):
        steps, states = m.rnn(x)
        return steps.square().mean(), states, m.head(steps[:, -1]).squeeze()

    module, x = Lambda(forward, rnn=nn.LSTM(2, 3, batch_first=True), head=nn.Linear(3, 1)), normal(2, 5, 2)
    assert jaxcov.load_model(module, x).output == "2"
    text = """(float[5,N,2] x) => (float[1,N,3] state, int64[5,1,N,1] label, float[5,1,N,3] y) {
        y, last = RNN<hidden_size=3>(x, w, r) state = Identity(last) label = ArgMax<axis=3>(y) }"""
    assert jaxcov.load_model(write(tmp_path, text, w=(1, 3, 2), r=(1, 3, 3))).output == "y"


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_module():
    module = headed()
    assert_close(paired(torch.jit.trace(module, torch.from_numpy(X)), CLASSES)(X), scores(module))


class Wrapped(linen.Module):
    function: object

    @linen.compact
    def __call__(self, x):
        return self.function(x)


def flax_net(function, x=X):
    return (module := Wrapped(function)), module.init(jax.random.key(0), x)


def test_flax_outputs():
    module, variables = net = flax_net(lambda x: (hidden := linen.Dense(8)(x), linen.Dense(3)(hidden)))
    assert_close(paired(net, CLASSES)(X), module.apply(variables, X)[1])
    with pytest.raises(InputError, match=r"0 \(shape 8\), 1 \(shape 3\)"):
        paired(net)
    net = flax_net(lambda x: {"scores": linen.Dense(3)(x), "output": linen.Dense(8)(x)})
    assert (paired(net).output, paired(net, CLASSES).output) == ("output", "scores")


def test_a_flax_carry_or_loss_needs_no_question():
    def function(x):
        carry, steps = linen.RNN(linen.GRUCell(3), return_carry=True)(x)
        return carry, steps.mean(), linen.Dense(3)(steps[:, -1])

    assert jaxcov.load_model(flax_net(function, x := normal(2, 5, 2)), x).output == "2"


def test_inspect(cli, three_heads):
    status, _, error = cli("inspect", f"--model={three_heads}")
    assert status == 2 and "price (shape 1). Name the one to test with --output" in error
    status, text, _ = cli("inspect", f"--model={three_heads}", "--output=price")
    assert status == 0 and "output price (of features, scores, price)" in text
