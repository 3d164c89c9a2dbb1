import dataclasses

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.binding.pairing import wanted_shape
from jaxcov.graph import ops
from jaxcov.graph.module import GraphModule
from jaxcov.tasks.inference import decoder_of
from tests import independent
from tests import sequence_toys as toys


def _seen(model, x):
    """For each row, the output's and every state's real steps, the neurons, and the answer."""
    model = model.sized(x.shape[1:])
    decoder = decoder_of(model, model.task)

    @jax.jit
    def run(params, x):
        trace = GraphModule(model.graph).apply({"params": params}, x)
        counted = trace._replace(layers={name: trace.layers[name] for name in model.graph.neurons()})
        states = [(v.swapaxes(0, 1), s.real.T) for s in trace.steps.values() for v in s.vectors.values()]
        if not decoder:
            return [trace.logits, counted.neurons()], states
        answer = decoder.decode(trace)
        return [counted.neurons()], [
            *states,
            (decoder.scores(trace), trace.answered != 0),
            (answer, answer >= 0),
        ]

    whole, stepwise = jax.device_get(run(model.params, np.float32(x)))
    return whole + [values[real] for values, real in stepwise]


_STEPS = np.random.default_rng(0).normal(size=(5, 8, 8)) * (toys.texts(5) > 0)[..., None]
_LETTERS = toys.texts(5, 12, toys.LETTERS)


@pytest.mark.parametrize(
    ("model", "x", "more"),
    [
        (lambda: toys.row_classifier("gru", padding=0, bidirectional=True), _STEPS, (2, 3)),
        (lambda: toys.language_model(depth=2), toys.texts(5), (3, 2)),
        (toys.spell_checker, _LETTERS, (4, 3)),
        (toys.recogniser, toys.sounds(5) / 32768, (0, 777)),
    ],
    ids=["gru", "language_model", "seq2seq", "ctc"],
)
def test_padding_changes_no_output_and_no_state_of_a_saved_model(model, x, more, tmp_path):
    jaxcov.save_model(model := model(), tmp_path / "m.safetensors")
    back = jaxcov.load_model(tmp_path / "m.safetensors")
    for field in ("graph", "task", "vocabulary", "output_vocabulary", "sample_rate"):
        assert getattr(back, field) == getattr(model, field)
    assert wanted_shape(back) == (None, *x.shape[2:])
    longer = np.pad(x, ((0, 0), more, *[(0, 0)] * (x.ndim - 2)))
    for ours, theirs in zip(_seen(model, x), _seen(back, longer), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_layers_have_plain_names_and_another_length_keeps_edited_weights():
    assert list(toys.language_model(depth=2).graph.recurrent) == ["lstm_1", "lstm_2"]
    assert list(toys.spell_checker().graph.recurrent) == ["encoder_1:forward", "encoder_1:backward"]
    model = toys.text_regressor()
    edited = model.changed(params=jax.tree.map(np.zeros_like, model.params))
    assert edited.sized((5,)).params is edited.params
    assert dataclasses.replace(model, name="copy").sized((5,)).graph.input_shape == (5,)
    with pytest.raises(InputError, match=r"shape \(None, 8\)"):
        toys.row_classifier().sized((8, 7))


def test_a_decoder_that_is_taught_its_own_answer_gives_the_same_logits():
    model = toys.spell_checker(seed=1)
    free = model.logits(_LETTERS).reshape(5, 14, -1)
    assert len(np.unique(free.argmax(axis=2))) > 1
    taught = jax.jit(
        lambda tokens: (
            GraphModule(model.graph, taught=tokens).apply({"params": model.params}, _LETTERS).logits
        )
    )
    np.testing.assert_allclose(taught(free.argmax(axis=2)).reshape(free.shape), free, atol=1e-4)
    other = taught(free.argmin(axis=2)).reshape(free.shape)
    np.testing.assert_allclose(other[:, 0], free[:, 0], atol=1e-4)  # a step never sees its own target
    assert not np.allclose(other[:, 1], free[:, 1], atol=1e-2)


@pytest.mark.parametrize("rate", [8000, 22050])
def test_log_mel_agrees_with_a_fourier_transform(rate):
    op, hop = ops.LogMel(rate), round(rate * 0.016)
    x = np.random.default_rng(0).normal(size=5 * hop + 3) * np.geomspace(1e-4, 0.3, 5 * hop + 3)
    np.testing.assert_allclose(
        jax.jit(op)({}, np.float32(x[None]))[0], independent.log_mel(x, rate), atol=1e-4
    )


def test_a_sound_lasts_to_its_last_sample_and_gradients_reach_it_through_silence():
    x = np.zeros((4, 10), np.float32)
    x[1, 3], x[2, 4], x[3, 9] = 1e-4, -1, 1
    assert jax.jit(ops.SoundMask(4))({}, x).tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
    model, sound = toys.recogniser(), np.float32(toys.sounds(2) / 32768)
    sound[:, 100:600] = sound[1] = 0
    gradient = np.array(jax.jit(jax.grad(lambda x: model.logits(x).sum()))(sound))
    assert np.isfinite(gradient).all()
    assert gradient[0, 1:100].all()
    assert not gradient[1].any()
