import gzip
import json

import numpy as np
import pytest

from jaxcov import load_data
from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabularies import extend_vocabulary, read_vocabulary, vocabulary_of

TEXTS = ['a "great" film , really', '"so" dull , dull', "café society is fine", "no ; no and no"]
LABELS = [1, 0, 1, 0]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]


@pytest.fixture
def file(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return path

    return write


def texts_of(data):
    return [data.vocabulary.decode(row) for row in data.x]


def table(pattern, texts=QUOTED):
    return "".join(
        pattern.format(text, label, row) for row, (text, label) in enumerate(zip(texts, LABELS, strict=True))
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", table("{0}\t{1}\n", TEXTS)),
        ("a.txt", table("{1}\t{0}\n", TEXTS)),
        ("a.tsv.gz", "sentence\tlabel\n" + table("{0}\t{1}\n")),
        ("a.csv", "\ufeffText,LABEL\r\n" + table("{0},{1}\r\n\r\n")),
        ("a.csv", "Reviews of 2024;;\n;;\nid;What they said;Liked\n" + table("{2};{0};{1}\n")),
        ("a.csv", "sep=|\n" + table("{0}|{1},0\n")),
        ("a.csv", ",0,1\n" + table("{2},{0},{1}\n")),
        ("a.csv", "text,label,notes\n" + table("{0},{1},seen by me {2}\n") + "text,label,notes\n"),
    ],
)
def test_tables_as_they_are_saved(file, name, content):
    data = load_data(file(name, content))
    assert (texts_of(data), data.y.tolist(), data.x.dtype) == (TEXTS, LABELS, np.int32)
    again = load_data(data.source, **data.options.given())
    assert (again.sha256(), again.y.tolist()) == (data.sha256(), LABELS)


def test_a_first_row_is_not_taken_for_a_header(file):
    data = load_data(file("a.tsv", "review\t1\n" + table("{0}\t{1}\n", TEXTS)))
    assert texts_of(data) == ["review", *TEXTS]


def test_quotation_marks_do_not_join_lines(file):
    texts = ['" it begins here', 'and it ends there "']
    assert texts_of(load_data(file("a.tsv", f"{texts[0]}\t1\n{texts[1]}\t0\n"))) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "text,label\nwell it is fine,1\nno, not at all,0\nit is so so,1\nit is bad,0\n",
            "line 3 has more cells",
        ),
        ('text,label\nit is fine,1\nit is so so,1\n"it is open,0\nit is bad,0\n', "quotation mark left open"),
        ("text,label\nit is fine,1\n,0\nit is bad,0\n", r"row 1 \(line 3\) .* has no text"),
        ("text,stars,price\nit is fine,1,2\nit is bad,0,3\n", "'stars', 'price'; choose with label_column="),
        ("a,b,label\nit is fine,so it is,1\nit is bad,is it not,0\n", "choose with text_column="),
        ("text,label\nit is fine,1\nit is bad,1\nTotal,2\n", "sum up the rows"),
        ("My own reviews\n" + table("{0},{1}\n"), "only above a header"),
    ],
)
def test_unclear_tables_are_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        load_data(file("a.csv", content))


def test_a_table_of_numbers_with_named_classes_is_no_text(file):
    data = load_data(
        file("a.csv", "size,source\n1.5,very big cat\n2,small dog\n3,very big cat\n4,small dog\n")
    )
    assert (data.vocabulary, data.shape, data.y.tolist()) == (None, (1,), [1, 0, 1, 0])


def test_a_built_vocabulary_has_the_most_frequent_first(file):
    path = file("a.txt.gz", "b c , b\n\nc a b\n")
    data = load_data(path)
    assert data.vocabulary.tokens == ("<pad>", "<unk>", "b", "c", ",", "a")
    assert data.x.tolist() == [[2, 3, 4, 2], [3, 5, 2, 0]]
    data = load_data(path, vocabulary_size=5, length=5, padding_side="left")
    assert data.x.tolist() == [[0, 2, 3, 4, 2], [0, 0, 3, 1, 2]]
    assert data.remarks == ("14.3% of the words in the texts unknown",)


def test_texts_are_cut_only_on_request():
    with pytest.raises(InputError, match="row 1 of the texts has 3 words, but an input holds 2"):
        load_data(["a b", "a b c"], length=2)
    assert texts_of(load_data(["a b", "a b c"], length=2, truncate="end")) == ["a b", "a b"]
    data = load_data(["a b", "a b c"], length=2, truncate="start")
    assert (texts_of(data), data.remarks) == (["a b", "b c"], ("1 cut at the start",))


def test_padding_changes_no_token():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefg"), size)) for size in rng.integers(2, 9, 40)]
    plain = load_data(texts)
    for settings in ({"length": 13}, {"padding_side": "left"}, {"length": 11, "padding_side": "left"}):
        data = load_data(texts, **settings)
        assert (data.vocabulary, texts_of(data)) == (plain.vocabulary, texts)
        assert np.array_equal(load_data(plain, **settings).x, data.x)
        assert np.array_equal(load_data(plain.x, vocabulary=plain.vocabulary, **settings).x, data.x)


def test_plain_text_may_be_indented_and_quoted(file):
    lines = ['"He said, and went on', *(f"on and on {n} " * 200 for n in range(100))]
    assert len(load_data(file("a.txt", "".join(f"\t{line}\n" for line in lines[::-1]) + "no indent"))) == 102
    assert len(load_data(file("a.txt", "\n".join(lines)))) == 101


def test_windows_of_a_stream(file):
    path = file("a.txt", " a b \n a <unk> b a \n")
    data = load_data(path, task="next_token", window=3)
    assert data.vocabulary.tokens == ("<pad>", "<unk>", "<eos>", "a", "b") == data.output_vocabulary.tokens
    assert data.x.tolist() == [[3, 4, 2], [3, 1, 4], [3, 0, 0]]
    assert data.y.tolist() == [[4, 2, 3], [1, 4, 3], [2, -1, -1]]
    data = load_data(
        path, task="next_token", window=3, vocabulary=vocabulary_of(["a", "b", "<unk>", "</s>"], "words")
    )
    assert (data.x.tolist(), data.y.tolist()) == ([[0, 1, 3], [0, 2, 1]], [[1, 3, 0], [2, 1, 0]])
    assert "left out" in data.remarks[0]


def test_pairs_share_a_vocabulary_and_leave_room_for_the_end(file):
    data = load_data(file("a.tsv", "ba\tabc\naa\ta\n"), task="sequence")
    assert data.vocabulary.tokens == ("<pad>", "<unk>", "<eos>", "a", "b", "c")
    assert data.output_vocabulary == data.vocabulary
    assert (data.x.tolist(), data.y.tolist()) == ([[4, 3, 0, 0], [3, 3, 0, 0]], [[3, 4, 5], [3, -1, -1]])


def test_a_folder_of_splits(file, tmp_path):
    for split in ("train", "dev", "test"):
        file(f"set/my.{split}.tsv", f"this is {split}\t1\nso is this {split}\t0\n")
    for settings, split in (({}, "test"), ({"training": True}, "train"), ({"split": "dev"}, "dev")):
        data = load_data(tmp_path / "set", **settings)
        assert (texts_of(data)[0], data.options.split) == (f"this is {split}", split)


def test_python_objects(tmp_path):
    pandas = pytest.importorskip("pandas")
    np.savez(tmp_path / "a.npz", x=TEXTS, y=LABELS)
    frame = pandas.DataFrame({"review": TEXTS, "label": LABELS})
    for given in (
        frame,
        (TEXTS, LABELS),
        (frame["review"], LABELS),
        ([t.split() for t in TEXTS], LABELS),
        tmp_path / "a.npz",
    ):
        data = load_data(given)
        assert (texts_of(data), data.y.tolist()) == (TEXTS, LABELS)
    with pytest.raises(InputError, match="row 1 of the inputs is no text"):
        load_data(["a b", None])


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        ("it 's n't is good , !", "It\u2019s good, isn't it!", "it 's good , is n't it !"),
        ("don't go well known", "Don't go (well-known).", "don't go well known"),
        ("N n the u.s. ,", "The U.S., N n", "the u.s. , N n"),
        ("café is 3.5 ...", "Cafe\u0301 is 3.5... now", "café is 3.5 ... <unk>"),
    ],
)
def test_raw_sentences_follow_the_vocabulary(tokens, text, expected):
    assert texts_of(load_data([text], vocabulary=vocabulary_of(["<pad>", "<unk>", *tokens.split()]))) == [
        expected
    ]


def test_characters_keep_their_case_where_the_vocabulary_has_both():
    atoms = vocabulary_of(["<pad>", "<unk>", "C", "c", "Cl", "f"], "characters")
    assert load_data(["CcClF"], vocabulary=atoms).x.tolist() == [[2, 3, 4, 1]]
    assert load_data(["Ab\xa0a"], vocabulary=vocabulary_of("ab ")).x.tolist() == [[0, 1, 2, 0]]


def test_raw_texts_build_a_vocabulary_of_parted_words():
    assert texts_of(load_data(["Well, it's fine.", "No!"], tokens="words")) == ["Well , it's fine .", "No !"]


def test_mostly_unknown_texts_are_refused():
    with pytest.raises(
        InputError, match=r"75% of the words .* not in the vocabulary, as in 'der the hund bellt'"
    ):
        load_data(["der the hund bellt"], vocabulary=vocabulary_of(["<pad>", "<unk>", "the"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.txt", "\ufeff[PAD]\r\n[UNK]\r\n\r\nthe \r\ncat\r\n"),
        ("v.txt", "\n[UNK]\nthe\ncat\n"),
        ("v.json", json.dumps(["<pad>", "<unk>", "the", "cat"])),
        ("v.json", json.dumps({"cat": 3, "<OOV>": 1, "the": 2, "rare": 4})),
        ("v.JSON", json.dumps({"1": "<UNK>", "2": "the", "3": "cat"})),
    ],
)
def test_files_of_tokens(file, name, content):
    known = read_vocabulary(file(name, content), size=4)
    assert (known.tokens[2:], known.padding, known.unknown, known.unit) == (("the", "cat"), 0, 1, "words")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "the\ncat\nthe\n", "'the' stands twice"),
        ("v.txt", "My tokens\nthe\n", "line 1, 'My tokens', is not one token"),
        ("v.txt", "a\n\nb\n", "line 2 is empty; write <space>"),
        ("v.txt", "a\nb\nc\nd\ne\n", "5 tokens, but the model has 4"),
        ("v.json", '{"a": 1, "b": 1}', "both have the number 1"),
        ("v.json", '{"a": 99999999999}', "has no number from 0"),
        ("v.json", "[1, 2]", "neither a list of tokens"),
    ],
)
def test_bad_files_of_tokens(file, name, content, message):
    with pytest.raises(InputError, match=message):
        read_vocabulary(file(name, content), size=4)


def test_where_the_blank_is(file):
    alphabet = read_vocabulary(file("v.txt", "# One on each line.\n \na\nb\n"))
    assert extend_vocabulary(alphabet, 4, "ctc").tokens == (" ", "a", "b", "<blank>")
    assert extend_vocabulary(vocabulary_of("_ab"), 3, "ctc").blank == 0
    piped = extend_vocabulary(vocabulary_of(["<pad>", "|", "A"]), 3, "ctc")
    assert (piped.blank, piped.space) == (0, 1)
    with pytest.raises(InputError, match="no blank"):
        extend_vocabulary(alphabet, 3, "ctc")


def test_public_sets(assets):
    lines = (assets / "data/sst2/train.tsv").read_text().splitlines()
    data = load_data(assets / "data/sst2", training=True)
    assert (texts_of(data), data.y.sum()) == ([" ".join(line.split()[:-1]) for line in lines], 3610)
    data = load_data(assets / "data/ptb", split="valid", task="next_token")
    assert ((data.y >= 0).sum(), data.shape) == (70_390 + 3_370 - 1, (10,))
    data = load_data(assets / "data/Lipophilicity.csv")
    assert (data.x.shape, data.y[0], data.vocabulary.unit) == ((4200, 267), 3.54, "characters")
