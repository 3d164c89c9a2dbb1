"""Layer values, against those of the source frameworks."""

import jax
import numpy as np
import pytest

import jaxcov
from tests import several_inputs
from tests.toys import dense_model, echo_model

RNG = np.random.default_rng(0)
SERIES = np.float32(RNG.normal(size=(3, 5, 4)))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach() if hasattr(theirs, "detach") else theirs, atol=1e-5)


def test_preprocessing_applies_unless_it_is_turned_off():
    model, x = echo_model(2).with_preprocessing(divide=2, mean=(1, 0), std=(1, 4)), np.uint8([[6, 8]])
    assert jaxcov.activations(model, x)["d0"].tolist() == [[2, 1]]
    assert jaxcov.activations(model, x, preprocess=False)["d0"].tolist() == [[6, 8]]


def test_bytes_are_grey_levels_for_a_model_of_images_and_else_a_question():
    model = dense_model((np.eye(4), np.zeros(4), "linear"), shape=(2, 2, 1))
    assert jaxcov.activations(model, np.full((1, 2, 2), 255, np.uint8), "d0")["d0"].tolist() == [[1] * 4]
    with pytest.raises(jaxcov.InputError, match="divide="):
        jaxcov.activations(echo_model(2), np.uint8([[6, 8]]))


def test_layers_are_chosen_by_name_or_pattern_and_have_gradients():
    model, x = echo_model(3), np.float32([[1, 2, 3]])
    assert list(jaxcov.activations(model, x, ["d1", "^d"])) == ["d1", "d0"]
    assert jax.grad(lambda x: jaxcov.activations(model, x, "d1")["d1"].sum())(x).tolist() == [[1, 1, 0]]
    with pytest.raises(jaxcov.InputError, match="d0, d1"):
        jaxcov.activations(model, x, "conv")


def test_several_inputs():
    model, data = several_inputs.make_model(), several_inputs.make_data(4)
    values, weights = jax.jit(jaxcov.activations)(model, data), model.params
    assert_close(values["embedded"][:, 0], weights["embedded"]["embeddings"][data["shop"]])
    assert_close(values["scores"], model(data | {"image": data["image"] / 255}))


@pytest.mark.integration
def test_keras_layers_states_and_masks(tmp_path):
    keras = pytest.importorskip("keras")
    layers, tokens = keras.layers, np.int32([[3, 1, 2, 0, 0], [4, 4, 1, 2, 3]])
    steps = [
        layers.Embedding(5, 4, mask_zero=True, name="embedded"),
        layers.LSTM(2, return_sequences=True, name="lstm"),
        layers.GRU(3, name="gru"),
        layers.Dense(2, activation="softmax", name="scores"),
    ]
    source = keras.Sequential([keras.Input((None,), dtype="int32"), *steps])
    source.save(tmp_path / "model.keras")
    values = jaxcov.activations(tmp_path / "model.keras", tokens)
    theirs = keras.Model(source.inputs[0], [each.output for each in steps])(tokens)
    ours = [values["embedded"], values["lstm"]["output"], values["gru"]["output"], values["scores"]]
    for own, other in zip(ours, theirs, strict=True):
        assert_close(own, other)
    lstm, state = values["lstm"], [np.zeros((1, 2), np.float32)] * 2
    assert lstm["real"].tolist() == (tokens > 0).tolist()
    for step in range(5):
        _, state = steps[1].cell(np.asarray(theirs[0])[1:, step], state)
        assert_close(lstm["h"][1:, step], state[0])
        assert_close(lstm["c"][1:, step], state[1])
    # Under jit, with the length that the file leaves open
    model = jaxcov.load_model(tmp_path / "model.keras")
    assert_close(jax.jit(lambda x: jaxcov.activations(model, x, "lstm"))(tokens)["lstm"]["c"], lstm["c"])
    with pytest.raises(jaxcov.InputError, match=r"example of shape \(5,\)"):
        jax.jit(jaxcov.activations)(model, tokens)


@pytest.mark.integration
def test_pytorch_convolutions_have_their_channels_last():
    torch = pytest.importorskip("torch")
    nn, x = torch.nn, np.float32(RNG.normal(size=(2, 3, 6, 5)))
    source = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)).eval()
    values = jax.jit(lambda x: jaxcov.activations(source, x))(x)
    for end in (1, 2):
        assert_close(values[str(end - 1)], source[:end](torch.tensor(x)).permute(0, 2, 3, 1))
    assert_close(values["3"], source(torch.tensor(x)))


@pytest.mark.integration
def test_pytorch_gates_in_both_directions():
    torch = pytest.importorskip("torch")

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(4, 3, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.lstm(x)[0].mean(dim=1)

    source, x = Reader().eval(), torch.tensor(SERIES)
    values = jax.jit(jaxcov.activations)(jaxcov.load_model(source, SERIES), SERIES)
    directions = [values[f"lstm:{name}"] for name in ("forward", "backward")]
    for own, weights, order in zip(
        directions, source.lstm.all_weights, (range(5), range(4, -1, -1)), strict=True
    ):
        h = c = torch.zeros(3, 3)
        for step in order:
            i, f, _, o = (x[:, step] @ weights[0].T + h @ weights[1].T + weights[2] + weights[3]).chunk(
                4, dim=1
            )
            h, c = torch.lstm_cell(x[:, step], (h, c), *weights)
            for name, theirs in {
                "h": h,
                "c": c,
                "i": i.sigmoid(),
                "f": f.sigmoid(),
                "o": o.sigmoid(),
            }.items():
                assert_close(own[name][:, step], theirs)
