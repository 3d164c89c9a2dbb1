"""Text and sound as a job gets them: fitted to its models, and recorded so that it can be repeated."""

import dataclasses
import json

import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from jaxcov.data.readers.sound import write_wav
from jaxcov.data.tokens.vocabularies import vocabulary_of
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, GraphBuilder
from jaxcov.graph.saving import save_model
from jaxcov.planning.inputs import load_inputs
from tests.tiers import in_tiers
from tests.toys import random_params

WORDS = vocabulary_of(["<pad>", "<unk>", "<eos>", "good", "bad", "film"])
TEXTS, TOKENS = ["Good film", "bad bad old film"], [[3, 5, 0, 0], [4, 4, 1, 5]]


def finished(net, stepwise, outputs, *inputs, **fields):
    cell = ops.Recurrent("gru", 3, "sequence" if stepwise else "last", masked=len(inputs) > 1)
    net.add("cell", cell, *inputs)
    net.add("out", ops.Dense(outputs), activation="softmax")
    return jaxcov.Model(net.graph(), random_params(net.graph(), np.random.default_rng(0)), **fields)


def reader(mask=None, *, stepwise=False, **fields):
    net = GraphBuilder((4,))
    masks = [] if mask is None else [net.add("mask", ops.Mask(mask), inner=True)]
    words = net.add("words", ops.Embedding(6, 2), INPUT)
    return finished(net, stepwise, 6 if stepwise else 2, words, *masks, **fields)


def listener(**fields):
    net = GraphBuilder((8,))
    return finished(net, True, 4, net.add("frames", ops.Reshape((4, 2))), **fields)


def loaded(model, data, labels=None, **settings):
    inputs = load_inputs(model, data, labels, settings)
    return inputs.data, inputs.inferred.domain, inputs


def test_texts_take_the_models_vocabulary():
    model = reader(vocabulary=WORDS)
    for given in (TEXTS, jaxcov.load_data(TEXTS)):
        data, domain, inputs = loaded(model, given)
        assert (data.x.tolist(), data.x.dtype) == (TOKENS, np.int32)
        assert (domain.kind, domain.shape, domain.padding) == ("text", (4,), 0)
        assert domain.usable.tolist() == [False] * 3 + [True] * 3
        assert "padding 0; 16.7% of the words in the texts unknown" in inputs.inferred.description
    data = loaded(model, jaxcov.load_data(TEXTS, ["pos", "neg"], rows="1:"))[0]
    assert (data.x.tolist(), data.y.tolist(), data.first_row) == (TOKENS[1:], [0], 1)


def test_an_imported_model_needs_its_vocabulary(tmp_path):
    with pytest.raises(InputError, match=r"has no vocabulary; give .* domain=FILE"):
        loaded(reader(), TEXTS)
    (path := tmp_path / "v.json").write_text(
        json.dumps({"<OOV>": 1, "good": 3, "bad": 4, "film": 5, "old": 6})
    )
    data, domain, inputs = loaded(reader(0), TEXTS, domain=path)
    assert (data.x.tolist(), domain.usable.sum(), inputs.models[0].vocabulary) == (TOKENS, 3, data.vocabulary)
    with pytest.raises(InputError, match="a vocabulary of its own"):
        loaded(reader(vocabulary=WORDS), TEXTS, domain=path)
    (path := tmp_path / "v.txt").write_text("good\nbad\nfilm\n")
    with pytest.raises(InputError, match=r"takes token 0 for padding, but .* that is 'good'"):
        loaded(reader(0), TEXTS, domain=path)
    with pytest.raises(InputError, match="no token is known to stand for padding"):
        loaded(reader(), TEXTS, domain=path)


@pytest.mark.parametrize(
    ("mask", "rows", "settings", "padding"),
    [
        (None, TOKENS, {}, 0),
        (None, [[0, 0, 1, 2], [1, 2, 3, 0]], {}, 0),
        (None, [[1, 0, 1, 0]], {}, None),
        (None, [[1, 2, 3, 4]], {}, None),
        (None, TOKENS, {"padding": "none"}, None),
        (None, TOKENS, {"padding": 5}, 5),
        (5, TOKENS, {}, 5),
    ],
)
def test_the_padding_of_token_numbers(mask, rows, settings, padding):
    data, domain, inputs = loaded(reader(mask), np.uint8(rows), **settings)
    assert (data.x.dtype, data.x.tolist(), domain.kind, domain.padding) == (np.int32, rows, "text", padding)
    assert inputs.subjects[0].divide == 1
    assert ("no padding" if padding is None else f"padding {padding}") in inputs.inferred.description


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (TOKENS, {"padding": 1}, "which masks 0"),
        (TOKENS, {"divide": 255}, "divide= would spoil"),
        (TOKENS, {"length": 9}, "whose inputs have length 4"),
        ([[1, 2, 3, 6]], {}, "holds 6, but model takes token numbers from 0 to 5"),
        ([[1, 2, 3, 1.5]], {}, "holds 1.5"),
        ([[1], [1, 2, 3, 4, 5]], {}, "row 1 has 5 steps, but an input holds 4"),
    ],
)
def test_tokens_that_do_not_suit(rows, settings, message):
    with pytest.raises(InputError, match=message):
        loaded(reader(0), rows, **settings)


def test_ragged_lists_are_padded():
    assert loaded(reader(5), [[1], [0, 2]])[0].x.tolist() == [[1, 5, 5, 5], [0, 2, 5, 5]]
    assert loaded(reader(), [[1], [3, 2]], padding_side="left")[0].x.tolist() == [[0, 0, 0, 1], [0, 0, 3, 2]]
    with pytest.raises(InputError, match="no token is known to stand for padding"):
        loaded(reader(), [[1], [0, 2]])
    net = GraphBuilder((3, 2))
    model = finished(net, False, 2, INPUT, net.add("mask", ops.Mask(-9, features=True), inner=True))
    data, domain, _ = loaded(model, [[[0.5, 1]], [[0, 0], [1, 0.5]]])
    assert data.x.tolist() == [[[0.5, 1], [-9, -9], [-9, -9]], [[0, 0], [1, 0.5], [-9, -9]]]
    assert (domain.kind, domain.padding, domain.low.min()) == ("series", -9, 0)
    np.testing.assert_allclose(domain.spread, np.sqrt(1 / 6))  # of the three real steps


def test_scores_at_each_step_need_a_task():
    with pytest.raises(InputError, match=r"task='next_token' .* task='sequence' .* task='ctc'"):
        loaded(reader(stepwise=True), TOKENS)
    with pytest.raises(InputError, match="needs a score for each token at each step"):
        loaded(reader(), TOKENS, task="sequence")
    data, _, inputs = loaded(reader(stepwise=True, task="next_token"), TOKENS)
    assert (inputs.task, data.y.tolist()) == ("next_token", [[5, -1, -1, -1], [4, 1, 5, -1]])


@pytest.mark.parametrize(
    "labels",
    [
        ["film", "good bad"],
        [[5], [3, 4]],
        [[5, 2, 4], [3, 4, 2]],
        [[0, 5], [3, 4]],
        [[5, -100], [3, 4]],
        np.eye(6)[[[5, 0], [3, 4]]],
    ],
)
def test_label_sequences(labels):
    data, _, inputs = loaded(reader(stepwise=True, vocabulary=WORDS), TEXTS, labels, task="sequence")
    assert (data.y[:, :2].tolist(), data.y.dtype) == ([[5, -1], [3, 4]], np.int32)
    assert (data.y[:, 2:] == -1).all()
    assert inputs.subjects[0].decoder.end == 2


def test_labels_that_the_model_cannot_write():
    model = reader(stepwise=True, task="sequence")
    with pytest.raises(InputError, match="row 1 holds 6, which is not a token's number"):
        loaded(model, TOKENS, [[1], [1, 6]])
    with pytest.raises(InputError, match="row 0 has 5 tokens, but model writes at most 4"):
        loaded(model, TOKENS, [[1] * 5, [1]])
    with pytest.raises(InputError, match="label_vocabulary="):
        loaded(model, TOKENS, ["good", "bad"])


def test_sound_takes_the_models_rate_and_alphabet(tmp_path):
    write_wav(tmp_path / "a.wav", np.int16([900] * 12), 16000)
    (tmp_path / "transcripts.csv").write_text("file,transcript\na.wav,B a\n")
    (alphabet := tmp_path / "alphabet.txt").write_text(" \na\nb\n")
    for given in (tmp_path, jaxcov.load_data(tmp_path, task="ctc")):
        data, domain, inputs = loaded(listener(sample_rate=8000), given, task="ctc", domain=alphabet)
        assert (data.sample_rate, (data.x != 0).tolist()) == (8000, [[True] * 6 + [False] * 2])
        assert (domain.kind, data.y.tolist()) == ("audio", [[2, 0, 1]])
        assert (inputs.subjects[0].decoder.blank, inputs.subjects[0].decoder.space) == (3, 0)


def _text_in_memory(folder):
    return reader(vocabulary=WORDS), TEXTS * 2, {"rows": "1:", "padding_side": "left", "labels": [0, 1] * 2}


def _splits_and_a_file_of_tokens(folder):
    for split in ("train", "test"):
        (folder / f"{split}.tsv").write_text("a good film\t1\nbad bad film\t0\n")
    (folder / "v.json").write_text(json.dumps(WORDS.tokens))
    return reader(), folder, {"domain": folder / "v.json"}


def _a_vocabulary_that_the_data_alone_has(folder):
    (folder / "a.txt").write_text("so so good\nso bad\n")
    save_model(reader(), folder / "m.safetensors")
    return (
        folder / "m.safetensors",
        jaxcov.load_data(folder / "a.txt", vocabulary=vocabulary_of(["<pad>", "bad", "so", "good"])),
        {},
    )


def _windows(folder):
    return reader(stepwise=True, vocabulary=WORDS), TEXTS, {"task": "next_token"}


def _ragged_tokens(folder):
    return reader(stepwise=True), [[0, 1], [2]], {"padding": 5, "task": "sequence", "labels": [[0], [1, 0]]}


def _resampled_sound(folder):
    write_wav(folder / "a.wav", np.int16([900] * 12), 16000)
    return (
        listener(sample_rate=8000),
        jaxcov.load_data(folder, ["a"], sample_rate=12000, task="ctc"),
        {"task": "ctc"},
    )


@pytest.mark.parametrize(
    "case",
    in_tiers(
        [
            _text_in_memory,
            _splits_and_a_file_of_tokens,
            _a_vocabulary_that_the_data_alone_has,
            _windows,
            _ragged_tokens,
            _resampled_sound,
        ]
    ),
)
def test_a_run_repeats_from_its_flags(tmp_path, cli, case):
    (folder := tmp_path / "given").mkdir()
    model, data, settings = case(folder)
    criterion = "kmnc:k=3" if "domain" in settings else "nc"
    jaxcov.measure(model, data, [criterion], out=tmp_path / "first", **settings)
    status, _, errors = cli("coverage", f"--flagfile={tmp_path}/first/flags.txt", f"--out={tmp_path}/again")
    assert status == 0, errors
    first, again = (jaxcov.load_run(tmp_path / name).summary for name in ("first", "again"))
    assert (again["data"]["sha256"], again["coverage"]) == (first["data"]["sha256"], first["coverage"])


def test_the_hash_tells_what_the_numbers_mean():
    data = jaxcov.load_data(TEXTS)
    others = (data, dataclasses.replace(data, vocabulary=WORDS), dataclasses.replace(data, sample_rate=8000))
    assert len({each.sha256() for each in others}) == 3
