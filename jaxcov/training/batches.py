"""The batches of an epoch. Short sequences go together, so that few steps are spent on padding."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcov.core.domain import Domain
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset, Rows

Numbers = Int[np.ndarray, " rows"]

_LEAST_BATCHES = 8  # of a bucket, whose length costs a compilation


class Examples(NamedTuple):
    """The rows and labels that one training sees. A place is a position among these rows."""

    rows: Numbers
    y: Rows
    noise: Mapping[int, Float[np.ndarray, " values"]] = MappingProxyType({})  # by place

    def read(self, data: Dataset, domain: Domain, places: Numbers) -> Float[np.ndarray, "b values"]:
        """Returns the inputs at those places, with their noise."""
        x = domain.view(data.take(self.rows[places]))
        for index in np.flatnonzero(np.isin(places, list(self.noise))) if self.noise else ():
            x[index] += self.noise[places[index]] * domain.real(x[index, None])[0]
        return x


def measure_lengths(data: Dataset, domain: Domain) -> Numbers:
    """Returns for each row the length up to its last step that is not padding."""
    steps = domain.shape[0]
    real = (domain.real(domain.view(x)).reshape(len(x), steps, -1).any(axis=2) for _, x in data.chunks())
    return np.concatenate([np.where(r.any(axis=1), steps - r[:, ::-1].argmax(axis=1), 0) for r in real])


def group_by_length(lengths: Numbers, size: int) -> dict[int, Int[np.ndarray, " _some"]]:
    """Returns the rows for each length to which some are cut. Those differ by a factor of √2 or more."""
    order, found = np.argsort(lengths, kind="stable"), dict[int, Numbers]()
    while len(order):
        longest = max(int(lengths[order[-1]]), 1)
        shorter = int(np.searchsorted(lengths[order], longest / np.sqrt(2)))
        shorter = min(shorter, len(order) - size)
        shorter = 0 if shorter < _LEAST_BATCHES * size else shorter - (shorter - len(order)) % size
        found[longest] = np.concatenate([found.get(longest, order[:0]), order[shorter:]])
        order = order[:shorter]
    return found


def plan_epoch(
    groups: dict[int, Int[np.ndarray, " _some"]], size: int, rng: np.random.Generator, steps: int = 1
) -> list[tuple[int, Int[np.ndarray, "steps size"]]]:
    """Returns each call's length and rows: up to so many `steps`, of batches of one length.

    A group's last batch is filled from its first, to keep one shape.
    """
    calls = []
    for length, rows in groups.items():
        batches = np.resize(rng.permutation(rows), (-(-len(rows) // size), size))
        calls += [(length, batches[first : first + steps]) for first in range(0, len(batches), steps)]
    return [calls[index] for index in rng.permutation(len(calls))] if len(groups) > 1 else calls


class Sample(NamedTuple):
    """The part of a large vocabulary that stands in for all of it in a softmax."""

    tokens: Int[np.ndarray, " some"]
    log_weights: Float[np.ndarray, " some"]  # of how many tokens each stands for


def sample_tokens(
    targets: Int[np.ndarray, "b steps"], tokens: int, others: int, rng: np.random.Generator
) -> tuple[Sample, Int[np.ndarray, "b steps"]]:
    """Returns every target and `others` or more of the rest, and the targets by their places among those.

    The weights make its sum of exponentials an unbiased estimate of the whole vocabulary's.
    """
    own = np.unique(targets[targets != NO_TOKEN])
    rest = np.setdiff1d(np.arange(tokens), own, assume_unique=True)
    drawn = rng.choice(rest, min(targets.size + others, tokens) - len(own), replace=False)
    weights = np.repeat([1, len(rest) / max(len(drawn), 1)], [len(own), len(drawn)])
    places = np.where(targets == NO_TOKEN, NO_TOKEN, np.searchsorted(own, targets))
    return Sample(
        np.concatenate([own, drawn], dtype=np.int32), np.log(weights, dtype=np.float32)
    ), places.astype(np.int32)
