"""Texts become the rows that the tokenizers library gives."""

import json

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.data.readers.arrays import snapshot
from tests.tiny_tokenizers import KINDS, SENTENCES, make_tokenizer

PAIRS = list(zip(SENTENCES[:4], SENTENCES[4:], strict=True))


def load(data, kind="wordpiece", **settings):
    return jaxcov.load_data(data, vocabulary=jaxcov.read_tokenizer(make_tokenizer(kind)), **settings)


def unpadded(data):
    return [row[row != data.vocabulary.padding].tolist() for row in data.x]


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ("wordpiece", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[SEP]"]),
        ("bpe", ["<|endoftext|>", None, None, None, None]),
        ("unigram", ["<pad>", "<unk>", "<s>", "</s>", None]),
    ],
)
def test_special_tokens_are_found_and_survive_a_file(kind, marks, tmp_path):
    known = jaxcov.read_tokenizer(make_tokenizer(kind))
    numbers = known.padding, known.unknown, known.start, known.end, known.separator
    assert [None if n is None else known.tokens[n] for n in numbers] == marks
    (tmp_path / "tokenizer.json").write_text(known.to_json(), encoding="utf-8")
    assert jaxcov.read_tokenizer(tmp_path) == known


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("texts", [SENTENCES, PAIRS])
def test_rows_are_the_librarys_with_room_to_grow(kind, texts):
    data, truth = load(texts, kind), [each.ids for each in make_tokenizer(kind).encode_batch(texts)]
    assert unpadded(data) == truth
    assert data.shape[0] >= max(map(len, truth)) + 4
    assert np.array_equal(data.narrowed("1:3").raw_texts, texts[1:3])


@pytest.mark.parametrize(("side", "direction"), [("end", "right"), ("start", "left")])
def test_truncation_keeps_the_special_tokens(side, direction):
    (tokenizer := make_tokenizer()).enable_truncation(8, direction=direction)
    assert unpadded(load(PAIRS, length=8, truncate=side)) == [e.ids for e in tokenizer.encode_batch(PAIRS)]


def test_the_settings_beside_a_tokenizer_limit_its_length(tmp_path):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 10}))
    with pytest.raises(InputError, match=r"row 0 .* has 14 tokens, but an input holds 10"):
        jaxcov.load_data(SENTENCES, vocabulary=jaxcov.read_tokenizer(tmp_path / "tokenizer.json"))


@pytest.mark.parametrize(
    ("header", "settings"), [("premise\thypothesis", {}), ("this\tthat", {"text_column": "this,that"})]
)
def test_two_columns_are_a_pair(header, settings, tmp_path):
    lines = [f"{header}\tlabel", *(f"{a}\t{b}\t{n % 2}" for n, (a, b) in enumerate(PAIRS))]
    (tmp_path / "pairs.tsv").write_text("\n".join(lines))
    data = load(tmp_path / "pairs.tsv", **settings)
    assert (unpadded(data), data.y.tolist()) == (unpadded(load(PAIRS)), [0, 1, 0, 1])
    assert data.options.text_column == header.replace("\t", ",")


def test_saved_rows_keep_their_texts_and_tokenizer(tmp_path):
    np.savez(tmp_path / "rows.npz", **snapshot(data := load(PAIRS, rows="1:4")))
    again = jaxcov.load_data(tmp_path / "rows.npz")
    assert (again.sha256(), again.raw_texts.tolist()) == (data.sha256(), list(map(list, PAIRS[1:])))


@pytest.mark.parametrize(
    ("texts", "settings", "cause"),
    [
        (["good [PAD] film"], {}, r"holds '\[PAD\]'"),
        (["good [SEP] film"], {}, "two columns"),
        (["good film", "\u200b"], {}, "row 1 .* no token"),
        ([(text, "good") for text in SENTENCES], {}, "texts with labels"),
        (SENTENCES, {"length": 2, "truncate": "end"}, "no room"),
    ],
)
def test_texts_that_the_model_would_misread_are_refused(texts, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(texts, **settings)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    for source, cause in (
        (tmp_path / "vocab.json", "no tokenizer"),
        (tmp_path, "no such file"),
        (3, "got a"),
    ):
        with pytest.raises(InputError, match=cause):
            jaxcov.read_tokenizer(source)
