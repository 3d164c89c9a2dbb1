"""The states of PyTorch's recurrent modules and of their ONNX files, against PyTorch's own cells."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jaxcov
from jaxcov import InputError
from jaxcov.binding.pairing import mask_padding
from jaxcov.graph.ops import OneHot
from tests.models.onnx_graphs import assert_close, assert_survives_saving, normal
from tests.models.steps import REAL, TOKENS, VOCABULARY, assert_same, assert_wired, observed
from tests.models.torch_nets import Lambda
from tests.tiers import in_tiers

CELLS = {nn.RNN: nn.RNNCell, nn.GRU: nn.GRUCell, nn.LSTM: nn.LSTMCell}
STACK = ["rnn:l0:forward", "rnn:l0:backward", "rnn:l1:forward", "rnn:l1:backward"]
WORDS = torch.from_numpy(TOKENS)


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def stepped(rnn, x, first):
    """For one sequence, the (steps, h and c, units) of each direction at each depth."""
    runs = []
    for depth in range(rnn.num_layers):
        for suffix in ("", "_reverse")[: 1 + rnn.bidirectional]:
            cell = CELLS[type(rnn)](x.shape[-1], rnn.hidden_size, rnn.bias)
            cell.load_state_dict({key: getattr(rnn, f"{key}_l{depth}{suffix}") for key in cell.state_dict()})
            state, states = first and tuple(each[len(runs), 0] for each in first), []
            for features in x.flip(0) if suffix else x:
                state = cell(features, state)
                states.append(torch.stack(state if isinstance(state, tuple) else (state,)))
            runs.append(torch.stack(states[::-1] if suffix else states))
        x = torch.cat([run[:, 0] for run in runs[-1 - rnn.bidirectional :]], 1)
    return runs


def assert_steps(steps, rnn, x, real=None, first=None):
    for row, features in enumerate(x):
        length = len(features) if real is None else real[row].sum()
        for got, expected in zip(steps.values(), stepped(rnn, features[:length], first), strict=True):
            assert got["real"] is None if real is None else (got["real"] == real).all()
            for name, vector in zip("hc", expected.unbind(1), strict=False):
                assert_same(got[name][row, :length], vector)


def text_model(forward, rnn, padding=0):
    embed = nn.Embedding(VOCABULARY, 3, padding_idx=padding)
    return Lambda(forward, embed=embed, rnn=rnn, fc=nn.Linear(4 + 4 * rnn.bidirectional, VOCABULARY)).eval()


def packed(m, x, **settings):
    lengths = (x != m.embed.padding_idx).sum(int(m.rnn.batch_first)).cpu()
    return m.rnn(pack_padded_sequence(m.embed(x), lengths, m.rnn.batch_first, **settings))


def exported(module, x, folder):
    batch = {"x": {int(module.rnn.batch_first): "steps", 1 - module.rnn.batch_first: "batch"}}
    torch.onnx.export(
        module, (x,), path := folder / "net.onnx", dynamo=False, input_names=["x"], dynamic_axes=batch
    )
    return jaxcov.load_model(path, TOKENS)


@pytest.mark.filterwarnings("ignore")
def test_a_language_model_that_takes_steps_first_and_flattens_them(tmp_path):
    def forward(m, x):
        return F.log_softmax(m.fc(m.rnn(m.embed(x.long()))[0].reshape(-1, 4)), 1)

    module, x, label = text_model(forward, nn.LSTM(3, 4, 2)), WORDS.T, "/rnn/LSTM"
    expected = module(x).view(*x.shape, -1).transpose(0, 1)
    for model, names in [
        (jaxcov.load_model(module, x), ["rnn:l0", "rnn:l1"]),
        (exported(module, x, tmp_path), [label, f"{label}_1"]),
    ]:
        output, steps, _ = observed(model, TOKENS)
        assert_same(output, expected)
        assert_wired(model.graph, names)
        assert_steps(steps, module.rnn, module.embed(WORDS))
        assert model.graph.vocabulary == VOCABULARY and model.graph.head
        assert mask_padding(model.graph) == (0 if names[0] == "rnn:l0" else None)  # a file has no padding_idx


@pytest.mark.parametrize(
    ("kind", "batch_first", "padding"), in_tiers([(nn.RNN, False, 0), (nn.GRU, True, 9)])
)
def test_a_packed_classifier(kind, batch_first, padding, capfd):
    def forward(m, x):
        return m.fc(torch.cat([*packed(m, x, enforce_sorted=not padding)[1][-2:]], 1))

    module = text_model(forward, kind(3, 4, 2, batch_first=batch_first, bidirectional=True), padding)
    words = torch.where(WORDS == 0, padding, WORDS)
    model = jaxcov.load_model(module, x := words if batch_first else words.T)
    assert capfd.readouterr() == ("", "")
    output, steps, _ = observed(model, words.numpy())
    assert_same(output, module(x))
    assert_wired(model.graph, STACK)
    assert_steps(steps, module.rnn, module.embed(words), REAL)
    assert [node.name for node in model.graph.nodes if node.mask] == ["embed", "rnn"]
    assert mask_padding(model.graph) == padding


@pytest.mark.integration
def test_a_packed_model_is_refused_padding_on_the_left_until_that_is_moved():
    module = text_model(
        lambda m, x: m.fc(torch.cat([*packed(m, x)[1]], 1)),
        nn.GRU(3, 4, batch_first=True, bidirectional=True),
        0,
    )
    left = np.array([np.roll(row, (row == 0).sum()) for row in TOKENS])
    with pytest.raises(InputError, match="give padding_side='right'"):
        jaxcov.measure(module, left, "hidden_state")
    moved = jaxcov.measure(module, left, "hidden_state", padding_side="right", length=7)
    assert moved == jaxcov.measure(module, TOKENS, "hidden_state")


@pytest.mark.filterwarnings("ignore")
def test_a_packed_tagger(tmp_path):
    def forward(m, x):
        return m.fc(pad_packed_sequence(packed(m, x)[0], True)[0]).softmax(-1)

    module = text_model(forward, nn.LSTM(3, 4, batch_first=True, bidirectional=True))
    for model, name in [
        (jaxcov.load_model(module, WORDS), "rnn"),
        (exported(module, WORDS, tmp_path), "/rnn/LSTM"),
    ]:
        output, steps, answered = observed(model, TOKENS)
        assert_same(output, module(WORDS))
        assert_wired(model.graph, [f"{name}:forward", f"{name}:backward"])
        assert_steps(steps, module.rnn, module.embed(WORDS), REAL)
        assert (answered == REAL).all() and mask_padding(model.graph) == 0
    assert_survives_saving(model, tmp_path)


def test_a_module_that_reads_how_far_its_batch_is_padded_is_refused():
    def forward(m, x):
        return pad_packed_sequence(packed(m, x, enforce_sorted=False)[0], True)[0].mean(1)

    with pytest.raises(InputError, match="mixes the inputs"):
        jaxcov.load_model(text_model(forward, nn.GRU(3, 4, batch_first=True)), WORDS)


def test_first_and_last_states_and_one_hot_tokens():
    def forward(m, x):
        first = tuple(each.expand(-1, len(x), -1).contiguous() for each in m.first)
        _, last = m.rnn(F.one_hot(x.T, VOCABULARY).float(), first)
        return torch.cat([*last[0], *last[1]], 1)

    rnn = nn.LSTM(VOCABULARY, 4, 2, bidirectional=True)
    module = Lambda(forward, rnn=rnn, first=nn.Parameter(torch.randn(2, 4, 1, 4)))
    model = jaxcov.load_model(module, WORDS)
    output, steps, _ = observed(model, TOKENS)
    assert_same(output, module(WORDS))
    assert_wired(model.graph, STACK, repeats=4)
    assert_steps(steps, rnn, F.one_hot(WORDS, VOCABULARY).float(), first=tuple(module.first))
    assert model.graph.embedding.op == OneHot(VOCABULARY)


@pytest.mark.parametrize(("kind", "settings"), in_tiers([(nn.LSTM, {"bias": False}), (nn.GRU, {})]))
def test_a_loop_over_stacked_cells(kind, settings):
    def forward(m, x):
        low = high = None
        for features in m.embed(x).unbind(1):
            low = m.low(features, low)
            high = m.high(m.drop(low[0] if kind is nn.LSTM else low), high)
        return torch.cat(high, 1) if kind is nn.LSTM else high

    rnn, cells = kind(3, 4, 2, **settings), [CELLS[kind](width, 4, **settings) for width in (3, 4)]
    for depth, cell in enumerate(cells):
        cell.load_state_dict({key: getattr(rnn, f"{key}_l{depth}") for key in cell.state_dict()})
    module = Lambda(
        forward, embed=nn.Embedding(VOCABULARY, 3), low=cells[0], high=cells[1], drop=nn.Dropout()
    )
    model = jaxcov.load_model(module.eval(), WORDS)
    output, steps, _ = observed(model, TOKENS)
    assert_same(output, module(WORDS))
    assert_wired(model.graph, ["low:forward", "high:forward"])
    assert_steps(steps, rnn, module.embed(WORDS))
    assert model.graph.neurons()["high#5"] == 4


@pytest.mark.parametrize(
    ("order", "between", "names"),
    [((2, 1, 0), lambda h: h, ["cell:backward"]), ((0, 2, 1), lambda h: h, []), ((0, 1, 2), torch.sin, [])],
)
def test_only_a_plain_loop_is_rolled_up(order, between, names):
    def forward(m, x):
        h = torch.zeros(len(x), 4)
        for step in order:
            h = between(m.cell(x[:, step], h))
        return h

    model = jaxcov.load_model(Lambda(forward, cell=nn.RNNCell(2, 4, nonlinearity="relu")), normal(2, 3, 2))
    assert_wired(model.graph, names)


def by_convolution(m, x):
    real, imag = F.conv1d(x[:, None], m.kernel, stride=8).chunk(2, 1)
    return real**2 + imag**2


def by_stft(m, x):
    spectrum = torch.stft(x, 16, 8, 12, torch.hann_window(12), normalized=True, return_complex=True)
    return (spectrum.reshape(len(x), 9, -1) / 2 * 3)[:, :, 1:].abs() ** 2


def by_parts(m, x):
    spectrum = torch.stft(x, 16, 8, window=torch.ones(16), center=False, return_complex=True)
    return spectrum.real.abs() + torch.view_as_real(spectrum).square().sum(-1) + spectrum.imag.exp()


@pytest.mark.parametrize("spectrogram", in_tiers([by_convolution, by_stft, by_parts]))
def test_a_speech_model_with_its_own_spectrogram(spectrogram):
    def features(m, x):
        return torch.log1p(spectrogram(m, x)).transpose(1, 2)

    module = Lambda(
        lambda m, x: m.fc(m.rnn(features(m, x))[0]).log_softmax(-1).transpose(0, 1),  # as CTCLoss takes it
        kernel=nn.Buffer(torch.randn(18, 1, 16)),
        rnn=nn.GRU(9, 4, batch_first=True, bidirectional=True),
        fc=nn.Linear(8, 5),
    )
    x = torch.from_numpy(normal(3, 48) / 4)
    output, steps, _ = observed(jaxcov.load_model(module, x), x.numpy())
    assert_close(output, module(x).transpose(0, 1))
    assert list(steps) == ["rnn:forward", "rnn:backward"]
    assert_steps(steps, module.rnn, features(module, x))


def test_a_projection_is_refused():
    with pytest.raises(InputError, match="proj_size"):
        jaxcov.load_model(nn.LSTM(3, 4, proj_size=2), np.ones((5, 1, 3), np.float32))
