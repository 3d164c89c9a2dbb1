"""The data that recipes make from their sources, written in forms that `--data` reads."""

import itertools
import string
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading, write_table
from jaxcov.core.task_names import NEXT_TOKEN, REGRESSION
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.arrays import open_npz
from jaxcov.data.readers.sound import FULL_SCALE, Sound, write_wav
from jaxcov.data.readers.sources import read_source
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.formats import open_table
from jaxcov.data.tokens.corpus import Texts, read_texts

DATA, CLIPS = "data", "clips"
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

_SHORTEST_MISSPELT = 4

Random = np.random.Generator


def molecules(source: Path, folder: Path, rng: Random, *, longest: int) -> None:
    """Writes the molecules whose SMILES are short enough, and holds a random tenth of them out."""
    options = DataOptions(text_column="smiles", label_column="exp")
    with reading(source, "a table"):
        table = read_texts(open_table(source, options), InputSpec(task=REGRESSION))
    assert table.y is not None
    rows = [row for row in zip(table.inputs, table.y, strict=True) if len(row[0]) <= longest]
    if len(rows) < 10:
        raise InputError(f"{source} has fewer than 10 molecules of up to {longest} characters")
    test, train = np.split(rng.permutation(len(rows)), [len(rows) // 10])
    for split, chosen in {"train": train, "test": test}.items():
        write_table(
            folder / DATA / f"{split}.csv", ("smiles", "target"), (rows[row] for row in chosen), verbatim=True
        )


def misspell(word: str, rng: Random) -> str:
    """Replaces, inserts or drops a letter, or swaps two neighbours."""
    typo = word
    while typo == word:
        at, letter = rng.integers(len(word)), string.ascii_lowercase[rng.integers(26)]
        pair = word[at : at + 2]
        typo = (
            word[:at]
            + (letter + pair[1:], letter + pair, pair[1:], pair[::-1])[rng.integers(4)]
            + word[at + 2 :]
        )
    return typo


def _find_phrases(sentences: Iterable[str], known: set[str], longest: int) -> Iterator[str]:
    """Yields disjoint runs of three or more known words, of which one is long enough for a typo."""
    for sentence in sentences:
        for is_known, run in itertools.groupby(sentence.split(), known.__contains__):
            for phrase in textwrap.wrap(" ".join(run), longest) if is_known else ():
                if len(words := phrase.split()) > 2 and max(map(len, words)) >= _SHORTEST_MISSPELT:
                    yield phrase


def _add_typos(phrase: str, rng: Random) -> str:
    """Misspells one of the longer words, and each other of those with a chance of a fifth."""
    words = phrase.split()
    longer = [index for index, word in enumerate(words) if len(word) >= _SHORTEST_MISSPELT]
    chosen = {longer[rng.integers(len(longer))], *(index for index in longer if rng.random() < 0.2)}
    return " ".join(misspell(word, rng) if index in chosen else word for index, word in enumerate(words))


def _read_sentences(source: Path, split: str) -> Sequence[str]:
    texts = source.is_dir() and read_source(
        str(source), DataOptions(split=split), False, InputSpec(task=NEXT_TOKEN)
    )
    if not isinstance(texts, Texts):
        raise InputError(f"{source} is not a folder of texts, such as ptb.train.txt and ptb.test.txt")
    return texts.inputs


def typos(source: Path, folder: Path, rng: Random, *, words: int, longest: int, copies: int) -> None:
    """Writes phrases of the most frequent `words` beside misspelt copies. No phrase is in both splits."""
    train, test = (_read_sentences(source, split) for split in ("train", "test"))
    counts = Counter(word for line in train for word in line.split() if word.isalpha() and word.islower())
    known = {word for word, _ in counts.most_common(words)}
    learnt = dict.fromkeys(_find_phrases(train, known, longest))
    new = [phrase for phrase in dict.fromkeys(_find_phrases(test, known, longest)) if phrase not in learnt]
    for split, phrases in {"train": [*learnt] * copies, "test": new}.items():
        if not phrases:
            raise InputError(f"the {split} split of {source} has no usable phrase of lower-case words")
        pairs = ((_add_typos(phrase, rng), phrase) for phrase in phrases)
        write_table(folder / DATA / f"{split}.csv", ("noisy", "clean"), pairs, verbatim=True)


def _join_clips(clips: Sequence[Sound], rate: int, rng: Random, *, varied: bool) -> Sound:
    """Joins clips with pauses, at a random gain and half the time over faint noise."""
    parts = []
    for clip in clips:
        if varied:
            places = np.arange(0, len(clip) - 1, rng.uniform(0.88, 1.12))
            clip = np.interp(places, np.arange(len(clip)), clip) * 2 ** rng.uniform(-0.5, 0.5)
        parts += [np.zeros(int(rng.uniform(0, 0.12) * rate)), clip]
    sound = np.concatenate(parts) * 2 ** rng.uniform(-1, 1)
    if rng.random() < 0.5:
        sound += rng.normal(0, sound.std() * 10 ** (-rng.uniform(25, 45) / 20), len(sound))
    return (sound * min(1, (FULL_SCALE - 1) / max(np.abs(sound).max(), 1))).round().astype(np.int16)


def digit_strings(source: Path, folder: Path, rng: Random, *, train: int, test: int, seconds: float) -> None:
    """Writes strings of one to four digits by one speaker, and the training clips in a folder by word."""
    with reading(source, "spoken digits"), open_npz(source) as file:
        keys = ("waveforms", "lengths", "labels", "speakers", "is_test")
        waveforms, lengths, labels, speakers, is_test = (file[key] for key in keys)
        clips = [row[:length] for row, length in zip(waveforms, lengths, strict=True)]
        words, rate = [DIGITS[label] for label in labels], int(file["sample_rate"])
        if waveforms.dtype != np.int16 or is_test.dtype != bool or is_test.all() or not is_test.any():
            raise InputError("it needs 16-bit waveforms, some of which is_test marks")
    for row in np.flatnonzero(~is_test):
        write_wav(folder / CLIPS / words[row] / f"{row:04}.wav", clips[row], rate)
    for split, count, own in (("train", train, ~is_test), ("test", test, is_test)):
        said = {}
        for name in (f"{number:05}.wav" for number in range(count)):
            rows = rng.choice(
                np.flatnonzero(own & (speakers == rng.choice(speakers[own]))), rng.integers(1, 5)
            )
            rows = rows[: max((lengths[rows].cumsum() <= seconds * rate).sum(), 1)]
            sound = _join_clips([clips[row] for row in rows], rate, rng, varied=split == "train")
            write_wav(folder / DATA / split / name, sound, rate)
            said[name] = " ".join(words[row] for row in rows)
        write_table(
            folder / DATA / split / "transcripts.csv", ("file", "transcript"), said.items(), verbatim=True
        )
