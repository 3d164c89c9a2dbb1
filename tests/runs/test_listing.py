"""Findings in text and in sound, as people see them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxcov.data.dataset import Dataset
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.reporting.listing import Listed, mark_changes, write_listing
from jaxcov.reporting.sheet import write_sheet
from tests.search.mutating import audio_domain

WORDS = Vocabulary(("<pad>", "a", "good", "fine", "film", "100%", "\x1b[2J\n"), padding=0)
LETTERS = Vocabulary(("<pad>", *"abc \t"), CHARACTERS, padding=0)


@pytest.mark.parametrize(
    ("seed", "x", "vocabulary", "text"),
    [
        ([1, 2, 4, 0], [1, 3, 4, 0], WORDS, "a [-good-]{+fine+} film"),
        ([0, 1, 2, 4], [0, 0, 1, 4], WORDS, "a [-good-] film"),
        ([1, 4, 0, 0], [1, 5, 3, 4], WORDS, "a {+100% fine+} film"),
        ([1, 2, 3, 4], [1, 5, 4, 0], WORDS, "a [-good fine-]{+100%+} film"),
        ([1, 6], [9, 6], WORDS, r"[-a-]{+<9>+} \x1b[2J\n"),
        ([1, 2], [1, 2], WORDS, "a good"),
        ([0], [0], WORDS, ""),
        ([1, 2, 4, 3, 5], [1, 3, 4, 3, 5], LETTERS, r"a[-b-]{+c+} c\t"),
        ([1, 1, 2, 3, 3], [3, 3, 2, 1, 1], LETTERS, "[-aabcc-]{+ccbaa+}"),
        ([7, 0, 12], [7, 0, 13], None, "7 0 [-12-]{+13+}"),
    ],
)
def test_marks_by_hand(seed, x, vocabulary, text):
    assert mark_changes(np.array(seed), np.array(x), vocabulary) == text


def test_both_texts_can_be_read_from_the_marks():
    for seed, x in np.random.default_rng(0).integers(5, size=(200, 2, 9)):
        text = mark_changes(seed, x, None, 4.0)
        for row, other in ((seed, r"\{\+.*?\+\}"), (x, r"\[-.*?-\]")):
            assert re.findall(r"\d", re.sub(other, "", text)) == [str(n) for n in row if n != 4]


def test_the_listing(tmp_path):
    rows = [
        Listed(3, "a {+café+}", "1", {"lstm": "0", "a\nlong name": "1\r"}, "swap"),
        Listed(7, "b", "", {}),
    ]
    write_listing(tmp_path / "findings.txt", iter(rows))
    assert (tmp_path / "findings.txt").read_text(encoding="utf-8").split("\n")[1:9] == [
        "",
        "row 3 (swap)",
        "  a {+café+}",
        "  expected:     1",
        "  lstm:         0",
        r"  a\nlong name: 1\r",
        "",
        "row 7",
    ]


@pytest.mark.parametrize("length", [24, 2400])
def test_the_sheet_draws_sounds_and_the_answers_given(tmp_path, length):
    seeds = np.zeros((2, 3000), np.int16)
    seeds[0, :length] = np.repeat([-32768, 16384], length // 2)
    x = seeds.copy()
    x[0, length // 4] += 5
    plan = SimpleNamespace(
        inferred=SimpleNamespace(domain=audio_domain(3000)), names=["ctc"], data=Dataset(seeds)
    )
    findings = {"x": x, "seed_row": [0, 1], "kind": ["", ""], "distance": [5.0, 0.0]}
    findings |= {"expected": np.int32([[1, 2]] * 2), "got": np.int32([[[1, -1]]] * 2)}

    def drawn(answers):
        write_sheet(tmp_path / "sheet.png", plan, findings, answers)
        return np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)

    sheet = drawn(lambda index: ("one two", "one"))
    seed, finding, difference = (sheet[36:101, left : left + 240, 1] < 255 for left in (10, 260, 510))
    assert seed.argmax(axis=0).tolist() == [64] * 120 + [16] * 120 and (seed == finding).all()
    assert np.flatnonzero(difference[0])[0] == 60 and difference[0].sum() == max(240 // length, 1)
    agreeing = drawn(lambda index: ("one two", "one two"))
    assert [
        bool(np.ptp(own[:, 760:], axis=2).any())
        for own in (sheet, agreeing, drawn(lambda index: ("1 2", "1")))
    ] == [
        True,
        False,
        True,
    ]
