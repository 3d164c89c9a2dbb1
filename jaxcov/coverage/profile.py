"""What a model does on its training set: each neuron's range and, for some layers, every row's values."""

import itertools
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_new, reading, writing
from jaxcov.coverage.reading import LOGITS
from jaxcov.coverage.statistics import Arrays, NeuronSampler, Statistic, TrainingSet
from jaxcov.data.readers.arrays import open_npz

FORMAT = 1
ROUNDING = 1e-5  # of a neuron's magnitude: ten times what the batch moves a value by
MAX_VALUES = 2**29  # of the rows that a profile keeps

_DESCRIPTION = "jaxcov_profile"


class Ranges(NamedTuple):
    """Each neuron's statistics over the training data."""

    low: Float[np.ndarray, " n"]
    high: Float[np.ndarray, " n"]
    mean: Float[np.ndarray, " n"]
    std: Float[np.ndarray, " n"]  # with divisor n


@dataclass(frozen=True, eq=False)
class Profile:
    """Holds what a model does on its training data, as `profile` records it.

    Attributes:
        rows: The number of training inputs.
        ranges: By layer, the range and spread of each neuron's values.
        origin: Which model made it, and how that model saw the data.

    Example:
        >>> model = jaxcov.train("lenet1", "digits", epochs=3)
        >>> jaxcov.profile(model, "digits", rows="0:100").save("profile.npz")
        >>> jaxcov.measure(model, "digits", "kmnc:k=10", profile="profile.npz")[0].value > 0
        True
    """

    rows: int
    ranges: Mapping[str, Ranges] = field(repr=False)  # by layer
    vectors: Mapping[str, Float[np.ndarray, "rows d"]] = field(repr=False)
    predicted: Int[np.ndarray, " rows"] | None = field(repr=False)  # kept with the vectors, for classes
    origin: Mapping[str, Any] = field(repr=False)
    path: Path | None = None  # that it was read from
    statistics: Mapping[str, Arrays] = field(default_factory=dict, repr=False)

    def statistic(self, wanted: Statistic) -> Arrays:
        """Returns the arrays of a statistic, or refuses a profile that was made without it."""
        if wanted.name not in self.statistics:
            held = f", only {'; '.join(self.statistics)}" if self.statistics else ""
            raise InputError(f"the profile holds no {wanted.name}{held}; make it anew with this criterion")
        return self.statistics[wanted.name]

    def of(self, layers: Iterable[str]) -> Ranges:
        """Returns the ranges of these layers' neurons, one after the other."""
        if missing := [name for name in layers if name not in self.ranges]:
            raise InputError(
                f"the profile left out layer {missing[0]!r}; make it anew with the same --layers"
            )
        return Ranges(*np.concatenate([np.zeros((4, 0)), *(self.ranges[name] for name in layers)], axis=1))

    def margin(self, layers: Iterable[str]) -> Float[np.ndarray, " n"]:
        """Returns how far rounding may move each neuron.

        One that barely wakes is still a sum of terms as large as its neighbours', so none counts as smaller
        than its layer's median.
        """
        margins = [np.zeros(0)]
        for ranges in (self.ranges[name] for name in layers):
            size = np.maximum(abs(ranges.low), abs(ranges.high))
            typical = np.sort(size)[-1 - np.count_nonzero(size) // 2]
            margins.append(ROUNDING * np.maximum(size, typical))
        return np.concatenate(margins)

    def by_class(self, layers: Sequence[str], classes: int) -> list[Float[np.ndarray, "_ d"]]:
        """Returns the training inputs' values of these layers, grouped by their predicted class."""
        if missing := [name for name in layers if name not in self.vectors]:
            raise InputError(
                f"the profile has no rows of layer {missing[0]!r}; make it anew with this criterion"
            )
        if classes > 1 and self.predicted is None:
            raise InputError("the profile was made for a regression; make it anew with --task=classes")
        predicted = np.zeros(self.rows, int) if classes == 1 or self.predicted is None else self.predicted
        groups = np.split(
            np.argsort(predicted, kind="stable"), np.bincount(predicted, minlength=classes).cumsum()[:-1]
        )
        return [np.concatenate([self.vectors[name][rows] for name in layers], axis=1) for rows in groups]

    def save(self, path: PathLike) -> None:
        """Writes the profile to a new file at `path`, which is an `.npz` archive whatever its name."""
        check_new(path := as_path(path))
        description = {
            "format": FORMAT,
            "rows": self.rows,
            "layers": {name: len(ranges.low) for name, ranges in self.ranges.items()},
            "vectors": list(self.vectors),
            "statistics": {name: list(arrays) for name, arrays in self.statistics.items()},
            "origin": self.origin,
        }
        arrays: dict[str, Any] = {_DESCRIPTION: json.dumps(description), **self.of(self.ranges)._asdict()}
        arrays |= {f"vectors{index}": rows for index, rows in enumerate(self.vectors.values())}
        arrays |= {} if self.predicted is None else {"predicted": self.predicted}
        for index, own in enumerate(self.statistics.values()):
            arrays |= {f"statistic{index}_{name}": array for name, array in own.items()}
        with writing(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)


def _split_by_layer(ranges: Iterable[np.ndarray], widths: Mapping[str, int]) -> dict[str, Ranges]:
    *parts, rest = np.split(np.array(list(ranges)), np.cumsum(list(widths.values()), dtype=int), axis=1)
    if rest.size or [part.shape[1] for part in parts] != list(widths.values()):
        raise InputError("its ranges do not fit its layers")
    return {name: Ranges(*part) for name, part in zip(widths, parts, strict=True)}


def is_profile(path: Path) -> bool:
    """Tells whether a file is a saved profile, as against training data."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        return _DESCRIPTION in archive


def read_profile(path: Path) -> Profile:
    with reading(path, "a profile"), open_npz(path) as archive:
        description = json.loads(str(archive[_DESCRIPTION]))
        if description["format"] != FORMAT:
            raise InputError(f"it has format {description['format']}; upgrade jaxcov to read it")
        ranges = _split_by_layer((archive[name] for name in Ranges._fields), description["layers"])
        vectors = {name: archive[f"vectors{index}"] for index, name in enumerate(description["vectors"])}
        statistics = {
            name: {key: archive[f"statistic{index}_{key}"] for key in keys}
            for index, (name, keys) in enumerate(description.get("statistics", {}).items())
        }
        return Profile(
            description["rows"],
            ranges,
            vectors,
            archive.get("predicted"),
            description["origin"],
            path.absolute(),
            statistics,
        )


def gather_profile(
    training: TrainingSet, kept: Iterable[str], statistics: Sequence[Statistic], origin: Mapping[str, Any]
) -> Profile:
    """Runs the model over its training data. The profile holds every row's values of the `kept` layers."""
    subject, rows, widths = training.subject, len(training.data), dict(training.subject.widths)
    kept = list(dict.fromkeys(kept))
    if rows * sum(widths[name] for name in kept) > MAX_VALUES:
        raise InputError(
            f"the profile would keep more than {MAX_VALUES:,} values; "
            "choose a narrower layer=, or fewer --profile_rows"
        )
    spans = dict(zip(widths, itertools.pairwise(itertools.accumulate([0, *widths.values()])), strict=True))
    vectors = {name: np.empty((rows, widths[name]), np.float32) for name in kept}
    classifies, neurons = subject.meaning.single_class, NeuronSampler(subject.neurons)
    predicted = np.empty(rows, np.int32) if kept and classifies else None
    samplers = [neurons, *(statistic.sampler for statistic in statistics)]
    for stretch, own in training.pool(
        samplers, [spans[name] for name in kept], [LOGITS] if classifies else []
    ):
        for values, part in zip(vectors.values(), own.vectors, strict=True):
            values[stretch] = part
        if predicted is not None:
            predicted[stretch] = own.predicted
    ranges = _split_by_layer(Ranges(**training.moments[neurons][0].summarize()), widths)
    learnt = {name: each.result(training) for name, each in {each.name: each for each in statistics}.items()}
    return Profile(rows, ranges, vectors, predicted, origin, statistics=learnt)
