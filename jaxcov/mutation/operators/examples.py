"""DeepMutation's operators on the training data. Each draws from all rows (global) or one class (local)."""

from collections.abc import Callable

import numpy as np

from jaxcov.core.domain import TEXT
from jaxcov.core.terminal import format_count
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, NoSiteError, Random, draw_indices
from jaxcov.training.batches import Examples, Numbers


def unchanged(target: MutationTarget) -> Examples:
    assert target.labels is not None
    return Examples(np.arange(len(target.labels), dtype=np.int64), target.labels)


def _make_row_maker(
    target: MutationTarget, verb: str, alter: Callable[[Examples, Numbers, Random], Examples], least: int = 1
) -> Maker:
    whole, forms = unchanged(target), target.options.forms
    turn = target.in_turn(np.unique(whole.y).tolist(), "no training rows")

    def make(key: int, rng: Random) -> Change:
        label = turn(key // len(forms)) if forms[key % len(forms)] == "local" else None
        pool = whole.rows if label is None else np.flatnonzero(whole.y == label)
        rows = pool[draw_indices(rng, len(pool), target.count(len(pool), least))]
        what = f"{verb} {format_count(len(rows), 'row')}" + ("" if label is None else f" of class {label}")
        new = alter(whole, rows, rng)
        same = not new.noise and np.array_equal(new.rows, whole.rows) and np.array_equal(new.y, whole.y)
        return Change(what, examples=None if same or not len(new.rows) else new)

    return make


def _take_rows(whole: Examples, rows: Numbers) -> Examples:
    return Examples(rows, whole.y[rows])


def repetition(target: MutationTarget) -> Maker:
    """DR: appends a second copy of the drawn rows."""
    return _make_row_maker(
        target, "repeats", lambda whole, rows, _: _take_rows(whole, np.append(whole.rows, rows))
    )


def missing(target: MutationTarget) -> Maker:
    """DM: drops the drawn rows."""
    return _make_row_maker(
        target, "drops", lambda whole, rows, _: _take_rows(whole, np.delete(whole.rows, rows))
    )


def shuffle(target: MutationTarget) -> Maker:
    """DF: permutes the drawn rows among their own places, each with its label."""

    def alter(whole: Examples, rows: Numbers, rng: Random) -> Examples:
        order = whole.rows.copy()
        order[rows] = rng.permutation(rows)
        return _take_rows(whole, order)

    return _make_row_maker(target, "shuffles", alter, least=2)


def label_error(target: MutationTarget) -> Maker:
    """LE: gives each drawn row one of the other labels, all equally likely."""

    def alter(whole: Examples, rows: Numbers, rng: Random) -> Examples:
        y, classes = whole.y.copy(), target.subject.classes
        y[rows] = (y[rows] + rng.randint(1, classes, len(rows))) % classes
        return whole._replace(y=y)

    return _make_row_maker(target, "mislabels", alter)


def noise(target: MutationTarget) -> Maker:
    """NP: adds N(0, σ²) to the drawn inputs as the model sees them, without clipping. Padding stays."""
    subject = target.subject
    if target.domain.kind == TEXT:
        raise NoSiteError("inputs that are tokens, to which no noise can be added")
    if len(subject.layout) > 1:
        raise NoSiteError("several inputs that vary; name the one for the noise with --vary")
    spread = np.broadcast_to(subject.divide * subject.std, target.domain.size)
    spread = spread.reshape(-1, 3)[:, ::-1].ravel() if subject.bgr else spread

    def alter(whole: Examples, rows: Numbers, rng: Random) -> Examples:
        added = {int(row): rng.normal(0, target.options.noise * spread).astype(np.float32) for row in rows}
        return whole._replace(noise=added)

    return _make_row_maker(target, "adds noise to", alter)
