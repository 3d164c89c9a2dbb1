"""Tables of synonyms, from files as people save them and from embeddings."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.search.mutators import synonyms
from jaxcov.search.mutators.synonyms import editable_tokens, embedding_synonyms, read_synonyms
from tests.search.mutating import text_domain

TOKENS = "<pad>", "<unk>", "film", "movie", "picture", "good", "café", "the", "n't", "!", "'s", "10:30"
WORDS = Vocabulary(TOKENS, padding=0, unknown=1)
DOMAIN = text_domain(5, len(WORDS), special=[1])


def read(tmp_path, text, name="synonyms.txt", vocabulary=WORDS):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    table = read_synonyms(tmp_path / name, DOMAIN, vocabulary)
    spelt = vocabulary.tokens if vocabulary else range(len(table))
    return {spelt[n]: [spelt[m] for m in row if m >= 0] for n, row in enumerate(table) if row.max() >= 0}


@pytest.mark.parametrize(
    "text",
    [
        "film,movie,picture\ngood,café\n",
        "\ufefffilm\tmovie\tpicture\r\n\r\ngood\tcafé\t\r\n\t\t\r\n",
        "FILM; Movie ;picture\rGood;CAFE\u0301",
        "film: movie, picture\ngood : café",
        "film:movie:picture\ngood:café",
        "film => movie | picture\ngood = café",
        "film movie picture\ngood café",
        'My synonyms\n\nword,synonyms\n"film","movie, picture"\ngood,"café"',
        ',Synonyms,note,Word\n0,"movie, picture",good,film\n1,café,,good\n2,film,,\n',
        "word,synonyms\nfilm,movie,picture\ngood,café",
        "film\t['movie', 'picture']\ngood\t['café']",
        "# film, good\nfilm,movie\ngood,café # or, movie\nfilm,picture\nfilm,movie,film",
        "film, flick, movie, motion picture, the, n't, !, 's, <unk>, picture\nthe, film\ngood,café\nmovie",
        '{"film": ["movie"], "good": "café", "Film": ["picture"], "movie": null, "film": []}',
    ],
)
def test_forms_of_one_table(tmp_path, text):
    assert read(tmp_path, text) == {"film": ["movie", "picture"], "good": ["café"]}


def test_numbers_letter_case_and_colons(tmp_path):
    assert read(tmp_path, "word,synonym\n2,3.0,1,99\n5: 4", vocabulary=None) == {2: [3], 5: [4]}
    assert read(tmp_path, '{"2": [3, "4"]}', vocabulary=None) == {2: [3, 4]}
    assert read(tmp_path, "10:30, good\nfilm: 10:30") == {"10:30": ["good"], "film": ["10:30"]}
    cased = Vocabulary(("<pad>", "<unk>", "film", "Film", "Movie", "movie"), padding=0, unknown=1)
    assert read(tmp_path, "film, movie, film", vocabulary=cased) == {"film": ["movie"], "Film": ["Movie"]}


def test_apostrophes_of_either_shape(tmp_path):
    words = Vocabulary(("<pad>", "<unk>", "film's", "movie's"), padding=0, unknown=1)
    assert read(tmp_path, "film\u2019s, movie's", vocabulary=words) == {"film's": ["movie's"]}


def test_a_header_is_no_entry(tmp_path):
    words = Vocabulary(("<pad>", "<unk>", "word", "option", "alternative"), padding=0, unknown=1)
    assert read(tmp_path, "Word; Alternative\noption; alternative", vocabulary=words) == {
        "option": ["alternative"]
    }


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "no word with synonyms"),
        ("film\nmovie\n", {}, "no word with synonyms"),
        ("car, auto\nthe, film", {}, "no word of it is in the vocabulary.*'car', 'auto'"),
        ("film, movie", {"vocabulary": None}, "no vocabulary is known"),
        ("2;3\n4;1,002", {"vocabulary": None}, "'002', in the entry of '4', is not a token's number"),
        ('{"film": ["movie"', {}, "not valid JSON"),
        ('{"film": [{"a": 1}]}', {}, "'film' must be a list of words"),
        ('[["film", "movie"]]', {"name": "a.JSON"}, "a list for each word"),
        ("film,café".encode("cp1252"), {}, "not UTF-8"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=f"{tmp_path.name}.*{message}"):
        read(tmp_path, text, **settings)


def test_negations_stay():
    negations = "not", "NO", "never", "n't", "isn\u2019t", "dont", "without", "cannot"
    words = Vocabulary((*negations, "note", "want", "the", "nothingness"))
    assert editable_tokens(text_domain(3, 12, None), words).tolist() == [False] * 8 + [True] * 4


def test_neighbours_against_scikit_learn(monkeypatch):
    monkeypatch.setattr(synonyms, "_SCORES", 1)
    vectors = np.random.default_rng(0).normal(size=(300, 9)) * np.linspace(0.1, 9, 300)[:, None]
    vectors[2], domain = 0, text_domain(5, 300, special=[1])
    table = embedding_synonyms(vectors, domain, k=4)
    nearest = NearestNeighbors(n_neighbors=4, metric="cosine").fit(vectors[3:]).kneighbors()[1] + 3
    assert (table[3:] == nearest).all() and (table[:3] == -1).all()
    some = embedding_synonyms(vectors, domain, k=4, needed=np.array([[0, 7], [250, 7]]))
    assert (
        np.flatnonzero(some.max(axis=1) >= 0).tolist() == [7, 250]
        and (some[[7, 250]] == table[[7, 250]]).all()
    )


def test_stop_words_and_punctuation_are_no_neighbours():
    table = embedding_synonyms(np.ones((len(WORDS), 2)), DOMAIN, WORDS, k=20)
    content = {WORDS.numbers[word] for word in ("film", "movie", "picture", "good", "café", "10:30")}
    assert set(np.flatnonzero(table.max(axis=1) >= 0)) == set(table[table >= 0]) == content
    with pytest.raises(InputError, match="fewer than two tokens"):
        embedding_synonyms(np.zeros((len(WORDS), 2)), DOMAIN, WORDS)
