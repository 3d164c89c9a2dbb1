"""Reference sounds for a transcript: recorded words joined together, or a synthetic voice."""

import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.loading import load_data
from jaxcov.data.readers.sound import Sound

ESPEAK = "espeak-ng"

_CLIPS = 50  # that are kept of each word
_PAUSE = 0.05  # seconds between words
_VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+m3", "en-us+m7")


class Speaker(NamedTuple):
    """Reads transcripts out by joining recorded words or, if it has no clips, with espeak-ng."""

    words: Shaped[np.ndarray, " clips"]
    lengths: Int[np.ndarray, " clips"]
    samples: Sound  # of all clips, one after the other
    rate: Int[np.ndarray, ""]

    @classmethod
    def of(cls, data: Dataset, labels: Sequence[str]) -> "Speaker":
        """Returns a speaker whose clips are the rows that are labelled with a single word."""
        words = np.array([label.strip().lower() for label in labels])
        single = np.array([len(word.split()) == 1 for word in words.tolist()])
        if not single.any() or not data.sample_rate:
            raise InputError(
                f"no recording in {data.source or 'the training data'} is of a single word; "
                f"give --speaker a folder with a subfolder of WAV files for each word, or {ESPEAK}"
            )
        own = (np.flatnonzero(words == word) for word in np.unique(words[single]))
        rows = np.concatenate([each[:: -(-len(each) // _CLIPS)] for each in own])
        clips = [np.trim_zeros(row.ravel(), "b") for row in data.take(rows)]
        return cls(
            words[rows], np.array(list(map(len, clips))), np.concatenate(clips), np.array(data.sample_rate)
        )

    @classmethod
    def named(cls, source: str, rate: int) -> "Speaker":
        if source.lower() == ESPEAK:
            _find_espeak()
            return cls(np.zeros(0, str), np.zeros(0, int), np.zeros(0, np.int16), np.array(rate))
        clips = load_data(source, sample_rate=rate)
        if clips.y is None or not clips.classes:
            raise InputError(
                f"--speaker={source} needs a subfolder of WAV files for each word, and two words or more"
            )
        return cls.of(clips, [clips.classes[number] for number in clips.y])

    def say(self, text: str, count: int) -> list[Sound]:
        """Returns `count` repeatable readings, five at most by espeak-ng, or none if it lacks a word."""
        if not text.split():
            return []
        if not len(self.words):
            return _synthesise(text, _VOICES[:count], int(self.rate))
        choices = [np.flatnonzero(self.words == word) for word in text.lower().split()]
        if not all(map(len, choices)):
            return []
        rng, ends = np.random.default_rng(zlib.crc32(text.encode())), self.lengths.cumsum()
        pause = np.zeros(int(_PAUSE * self.rate), self.samples.dtype)

        def clip(among: np.ndarray) -> Sound:
            number = rng.choice(among)
            return self.samples[ends[number] - self.lengths[number] : ends[number]]

        return [
            np.concatenate([part for among in choices for part in (clip(among), pause)]) for _ in range(count)
        ]


def _find_espeak() -> str:
    if not (path := shutil.which(ESPEAK)):
        raise InputError(
            f"{ESPEAK} is not installed; install it, or give --speaker a folder of recorded words"
        )
    return path


def _synthesise(text: str, voices: Sequence[str], rate: int) -> list[Sound]:
    with tempfile.TemporaryDirectory() as folder:
        for number, voice in enumerate(voices):
            # On its input, so that no transcript is taken for a flag; [[ would start phonemes.
            argv = [_find_espeak(), "--stdin", "-v", voice, "-w", str(Path(folder, f"{number}.wav"))]
            done = subprocess.run(
                argv, input=text.replace("[", " ").encode(), capture_output=True, check=False
            )
            if done.returncode:
                raise InputError(f"{ESPEAK} failed: {done.stderr.decode(errors='replace').strip()}")
        return list(load_data(folder, sample_rate=rate).take(slice(None)))
