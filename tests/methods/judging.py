"""A small search for each method and kind of input, whose stored findings NumPy judges again."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxcov
from tests import independent
from tests import sequence_toys as toys


class Case(NamedTuple):
    files: list
    x: np.ndarray
    answer: Callable  # from rows to a list that holds, for each, a tuple of each model's answer


def make_cases(folder, digit_models, digits):
    def saved(model, name):
        jaxcov.save_model(model, folder / f"{name}.safetensors")
        return folder / f"{name}.safetensors"

    def of_images(files):
        return Case(files, images, lambda x: list(map(tuple, independent.votes(files, x[..., None] / 255))))

    images = digits.x[:60]
    rows, text = saved(toys.row_classifier(), "rows"), saved(toys.text_classifier(), "text")
    sound = saved(toys.recogniser(), "sound")
    return {
        "image": of_images(digit_models[:1]),
        "pair": of_images(digit_models),
        "rows": Case([rows], images, lambda x: list(zip(independent.lstm_votes(rows, x / 255)))),
        "text": Case([text], toys.texts(30), lambda x: list(zip(independent.lstm_votes(text, x)))),
        "sound": Case(
            [sound], toys.sounds(6), lambda x: [(independent.transcribe(sound, row, toys.RATE),) for row in x]
        ),
    }


def _read_answers(column):
    """A stored sequence is filled up with -1."""
    if column.ndim == 2:
        return list(map(tuple, column))
    return [tuple(tuple(tokens[tokens >= 0]) for tokens in row) for row in column]


def assert_findings_are_real(case, method, out, **settings):
    """Each stored finding fails under NumPy, and a replay says of each what NumPy says."""
    run = jaxcov.generate(method, case.files, case.x, out=out, **settings)
    parts = {path: dict(np.load(path)) for path in sorted((out / "findings").glob("*.npz"))}
    found = {key: np.concatenate([part[key] for part in parts.values()]) for key in ("x", "seed_row", "got")}
    expected = np.concatenate([part["expected"][:, None] for part in parts.values()])
    before, after = case.answer(case.x[found["seed_row"]]), case.answer(found["x"])
    assert len(after) == run.summary["findings"] >= 2 and found["x"].dtype == case.x.dtype
    assert after == _read_answers(found["got"])
    assert before == [each * len(case.files) for each in _read_answers(expected)]
    assert all(
        len(set(new)) > 1 if len(new) > 1 else new != old for old, new in zip(before, after, strict=True)
    )
    assert jaxcov.replay(out)[:3] == (len(after), [], [])

    passing, failing = [], []
    for path, part in parts.items():
        part["x"][::2] = case.x[part["seed_row"][::2]]
        np.savez(path, **part)
        passing += part["seed_row"][::2].tolist()
        failing += part["seed_row"][1::2].tolist()
    replayed = jaxcov.replay(out)
    assert (replayed.not_failing, replayed.failing) == (passing, failing) and not replayed.ok
