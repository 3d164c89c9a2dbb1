"""Text mutations, against the sets of texts that each operator can make by hand."""

import string
from collections import Counter

import jax
import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.search.mutators.text import text_mutator
from tests.search.mutating import MOST, audio_domain, check_lowering, descend, offspring, text_domain

SPECIAL = {"padding": 0, "unknown": 1, "start": 2, "end": 3}
WORDS = Vocabulary(("_", "?", "<", ">", "not", "the", "good", "fine", "film", "movie", "plot"), **SPECIAL)
LETTERS = Vocabulary(("_", "?", "<", ">", " ", ".", *"abc", *"AB"), CHARACTERS, **SPECIAL)
SYNONYMS = np.full((11, 2), -1)
SYNONYMS[[6, 7, 8, 9]] = [7, -1], [4, 6], [1, 9], [9, 8]  # a negation, a special token and the word itself
LENGTH, ROWS = 12, 24


def rows(texts, vocabulary=WORDS, left=False, length=LENGTH):
    numbers = [
        [vocabulary.numbers[t] for t in (text.split() if vocabulary is WORDS else text)] for text in texts
    ]
    return np.int32(
        [[0] * (length - len(n)) * left + n + [0] * (length - len(n)) * (not left) for n in numbers]
    )


def make(mutations=None, length=LENGTH, vocabulary=WORDS, padding=0, **settings):
    domain = text_domain(length, len(vocabulary), padding, vocabulary.special)
    synonyms = SYNONYMS if vocabulary is WORDS else None
    return text_mutator(domain, mutations, synonyms, vocabulary=vocabulary, **settings), domain


def reached(text, vocabulary=WORDS, **settings):
    """The texts that each operator makes."""
    mutator, domain = make(vocabulary=vocabulary, **{"alpha": (0, 0)} | settings)
    seeds, _, columns, names = next(descend(mutator, domain, rows([text] * ROWS, vocabulary), 1))
    assert mutator.holds(domain, seeds, columns).all()
    return {name: set(map(vocabulary.decode, columns["x"][names == name])) for name in set(names)}


def test_each_operator_by_hand():
    assert reached("< not good ? film >") == {
        "synonym": {"< not fine ? film >", "< not good ? movie >"},
        "swap": {"< not film ? good >"},
        "deletion": {"< not ? film >", "< not good ? >"},
        "insertion": {
            text.format(word)
            for word in ("fine", "movie")
            for text in (
                "< not {} good ? film >",
                "< not good {} ? film >",
                "< not good ? {} film >",
                "< not good ? film {} >",
            )
        },
    }


def test_a_word_is_replaced_wherever_it_stands_and_one_word_is_left():
    assert reached("film the film")["synonym"] == {"movie the movie"}
    assert reached("good film", alpha=(1, 1))["synonym"] == {"fine movie"}
    assert reached("good film", alpha=(1, 1))["deletion"] == {"good", "film"}
    assert reached("plot") == reached("< ? not >") == reached("") == {}
    assert "insertion" not in reached("good film " * 6)


def test_typos_stay_inside_words():
    made = reached("ab A.", LETTERS)
    assert made["synonym"] == {"bb A.", "cb A.", "aa A.", "ac A.", "ab B."}
    assert (made["swap"], made["deletion"]) == ({"ba A."}, {"a A.", "b A."})
    gaps = "{}ab A.", "a{}b A.", "ab{} A.", "ab {}A.", "ab A{}."
    assert made["insertion"] == {gap.format(letter) for gap in gaps for letter in "abcB"}


def test_operators_are_equally_likely_and_alpha_sets_their_strength():
    text = "".join(np.random.default_rng(0).choice(list(string.ascii_lowercase), 40))
    letters = Vocabulary(("_", *string.ascii_lowercase), CHARACTERS, padding=0)
    mutator, domain = make(length=50, vocabulary=letters, alpha=(0.1, 0.1), max_edits=1)
    seeds, _, columns, names = next(descend(mutator, domain, rows([text] * 100, letters, length=50), 1))
    assert list(Counter(names).values()) == pytest.approx([400] * 4, rel=0.15)
    grown = np.count_nonzero(columns["x"], axis=1) - 40
    assert (
        set(grown[names == "insertion"])
        == set((columns["x"] != seeds)[names == "synonym"].sum(axis=1))
        == {4}
    )
    assert grown[names == "deletion"].mean() == pytest.approx(-4, abs=0.3)


def random_texts(vocabulary, longest):
    rng, space = np.random.default_rng(1), " " * (vocabulary is WORDS)
    inner = [vocabulary.tokens[1], *vocabulary.tokens[4:]]
    return [space.join(["<", *rng.choice(inner, rng.integers(longest - 1)), ">"]) for _ in range(ROWS)]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("vocabulary", [WORDS, LETTERS], ids=["words", "letters"])
def test_descendants_stay_near_their_seeds(vocabulary, left):
    start = rows(random_texts(vocabulary, LENGTH), vocabulary, left)
    mutator, domain = make(vocabulary=vocabulary, alpha=(0.1, 0.5), seeds=start)
    assert mutator.left == left
    at_limit, fixed = 0, set("?<> .") | {"not"}
    for seeds, parents, columns, _ in descend(mutator, domain, start, 8):
        assert (columns["x"] != parents).any(axis=1).all() and mutator.holds(domain, seeds, columns).all()
        for seed, x in zip(seeds, columns["x"], strict=True):
            before, after = vocabulary.spelt(seed), vocabulary.spelt(x)
            room = max(2, len(before) * 2 // 5) - Levenshtein.distance(before, after)
            assert room >= 0 and (after[0], after[-1]) == ("<", ">") and x[-left] != 0
            assert [t for t in before if t in fixed] == [t for t in after if t in fixed]
            at_limit += room == 0
    assert at_limit > 300


def test_the_amount_and_the_side_of_the_padding_change_nothing():
    texts, made = random_texts(WORDS, 8), []
    for length, left in ((LENGTH, False), (LENGTH, True), (37, False)):
        mutator, domain = make(length=length, alpha=(0.1, 0.5))
        generations = descend(mutator, domain, rows(texts, left=left, length=length), 3)
        made.append([WORDS.decode(x) for _, _, columns, _ in generations for x in columns["x"]])
    assert made[0] == made[1] == made[2] and len(made[0]) > 500


def test_padding_inside_a_row_is_a_token_that_stays():
    mutator, domain = make(alpha=(0.1, 0.5))
    start = rows(["good _ film", "_ good film the plot", "_ " + "good film " * 5] * (ROWS // 3))
    for seeds, _, columns, _ in descend(mutator, domain, start, 3):
        assert mutator.holds(domain, seeds, columns).all() and len(seeds)


@pytest.mark.parametrize("settings", [{"in_place": True}, {"padding": None}])
def test_in_place_or_without_padding_no_token_shifts(settings):
    mutator, domain = make(**settings)
    assert mutator.names == ("synonym", "swap")
    start = rows(["the good ? film not plot " * 2] * 2)
    for seeds, _, columns, _ in descend(mutator, domain, start, 3):
        assert (columns["x"][:, 2::6] == 1).all() and mutator.holds(domain, seeds, columns).all()
    assert not mutator.holds(domain, start, {"x": start[:, [0, 2, 1, *range(3, 12)]]}).any()
    with pytest.raises(InputError, match="deletion changes a text's length, but"):
        make(["Deletion"], **settings)


def test_holds_refuses_what_no_mutation_makes():
    mutator, domain = make()
    wrong = ["< not plot plot plot >", "< good film the >", "the < not good film the >", "< not ? film the >"]
    x = np.concatenate(
        [rows([*wrong, "< not good _ film the >"]), rows(["< not fine film the >"] * 2, left=True)]
    )
    x[-1] = rows(["< not fine film the >"])
    seeds = rows(["< not good film the >"] * 7)
    assert mutator.holds(domain, seeds, {"x": x}).tolist() == [False] * 6 + [True]
    x[-1, 2] = 99
    assert not mutator.holds(domain, seeds, {"x": x}).any()


def test_the_quota_and_the_inputs():
    mutator, domain = make()
    seeds = rows(["good film the plot"] * ROWS, left=True)
    parents = mutator.encode(domain, seeds)
    genomes, _, valid = offspring(mutator, parents, quota=5)
    assert (valid.reshape(ROWS, MOST).sum(axis=1) == 5).all()
    x = mutator.columns(domain, genomes, seeds)["x"]
    assert x.dtype == seeds.dtype and (jax.jit(mutator.inputs)(domain, genomes) == domain.view(x)).all()
    assert (mutator.potential(parents) == 2).all() and (mutator.potential(genomes)[valid] < 2).all()
    assert mutator.columns(domain, mutator.encode(domain, seeds[:0]), seeds)["x"].shape == (0, LENGTH)
    check_lowering(mutator, domain, seeds)


def test_errors():
    domain = text_domain(5, 11)
    assert text_mutator(domain).names == ("swap", "deletion")
    for arguments, message in [
        ((domain, ["synonym"]), "synonym needs synonyms"),
        ((domain, ["blur"]), "unknown text mutation 'blur'"),
        ((domain, None, None, (0.5, 0.1)), "within 0 to 1"),
        ((audio_domain(5),), "the data is audio"),
    ]:
        with pytest.raises(InputError, match=message):
            text_mutator(*arguments)
