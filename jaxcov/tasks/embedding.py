"""An output that is a vector, whose direction says what the input is like."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import EMBEDDING, NO_TOKEN
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.labels import group_labels
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer, JudgedAnswer, Predict

MEAN, FIRST_TOKEN = "mean", "cls"

_GALLERY_ROWS = 1000
_POOLED_VALUES = 2**26  # at once
_SAME = 1e-5  # a cosine distance below this is rounding
_NO_LABEL = -1


class Gallery(NamedTuple):
    """The rows of the data among which neighbours are sought."""

    rows: Int[Any, " rows"]
    vectors: Float[Any, "rows features"]  # of length 1
    labels: Int[Any, " rows"]

    def measure_distances(self, vectors: Float[Any, "b features"]) -> Float[Any, "b rows"]:
        """Returns the cosine distance from each of these unit vectors to each row."""
        if isinstance(vectors, np.ndarray):
            return 1 - vectors @ self.vectors.T
        return 1 - jnp.matmul(vectors, self.vectors.T, precision=lax.Precision.HIGHEST)

    def find_nearest(self, vector: Float[np.ndarray, " features"], but: int) -> int:
        """Returns the place of the nearest row, other than row `but` of the data."""
        return int(np.where(self.rows == but, np.inf, self.measure_distances(vector[None])[0]).argmin())


def _normalise(vectors: Float[Any, "b features"]) -> Float[Array, "b features"]:
    return vectors * lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(axis=1, keepdims=True), 1e-30))


def _read_groups(data: Dataset) -> Int[np.ndarray, " rows"]:
    return np.full(len(data), _NO_LABEL, np.int32) if data.y is None else group_labels(data)


@dataclass(frozen=True)
class Embeddings(ArrayTask):
    """An input fails if it drifts from its seed by a cosine distance of over --max_gap.

    It also fails if an unrelated row of the data is its nearest neighbour, ahead of its own seed. A row is
    unrelated if it lies over --max_gap from the seed and has another label, or none. So the `baseline` of an
    expectation is the seed's label.
    """

    name = EMBEDDING
    needs = "one vector for each input, or --pooling for one at each token"
    measure = "neighbour_accuracy"
    gap = "an unrelated nearest neighbour, or a cosine drift"
    held_to_labels = False

    def suits(self, shape: tuple[int, ...]) -> bool:
        return sum(size > 1 for size in shape) == 1

    def targets(self, data: Dataset, outputs: int | None) -> Int[np.ndarray, " rows"]:
        return group_labels(data)

    def answers(self, trace: Trace) -> Float[Array, "b features"]:
        return _normalise(trace.output)

    def error(self, answers: Float[Any, "b features"], expected: ExpectedAnswer) -> Float[Any, " b"]:
        """Returns 1 − cos, in a form that keeps its digits near 0."""
        return ((answers - expected.answer) ** 2).sum(axis=1) / 2

    def embed_rows(
        self, data: Dataset, rows: Int[np.ndarray, " rows"], predict: Predict
    ) -> Float[np.ndarray, "rows features"]:
        return predict(rows)

    def calibrate(self, data: Dataset, predict: Predict) -> Gallery:
        rows = evenly_spaced(len(data), _GALLERY_ROWS)
        finite = np.isfinite(outputs := self.embed_rows(data, rows, predict)).all(axis=1)
        vectors = np.asarray(_normalise(outputs[finite].astype(np.float32)))
        return Gallery(rows[finite].astype(np.int32), vectors, _read_groups(data)[rows[finite]])

    def usual_gap(self, calibration: Gallery) -> float:
        """Returns half the median distance between two rows that differ."""
        distances = calibration.measure_distances(calibration.vectors)
        if not (apart := distances[distances > _SAME]).size:
            raise InputError(
                "the embeddings do not vary over these rows, so their scale is unknown; give --max_gap"
            )
        return float(f"{np.median(apart) / 2:.2g}")

    def score(self, answers: Float[np.ndarray, "rows features"], targets: Any, calibration: Any) -> float:
        """Returns the share of rows whose nearest other row has their label, among those that can."""
        similarities = np.nan_to_num(answers @ answers.T, nan=-2.0)
        np.fill_diagonal(similarities, -np.inf)
        has_peer = np.bincount(targets)[targets] > 1
        is_right = targets[similarities.argmax(axis=1)] == targets
        return float(is_right[has_peer].mean()) if has_peer.any() else np.nan

    def given(self, data: Dataset, labelled: bool) -> ExpectedAnswer:
        return super().given(data, False)._replace(baseline=_read_groups(data))

    def _measure_lead(self, answers: Array, expected: ExpectedAnswer, max_gap: Any) -> Float[Array, " b"]:
        """Returns how much nearer the nearest row is than all related ones, if it is unrelated."""
        gallery, label = expected.calibration, expected.baseline[:, None]
        related = gallery.measure_distances(lax.stop_gradient(expected.answer)) <= max_gap
        related |= (label == gallery.labels[None]) & (label != _NO_LABEL)
        distances = gallery.measure_distances(answers)
        nearest_related, nearest_other = (
            jnp.where(rows, distances, 4.0).min(axis=1, initial=4.0) for rows in (related, ~related)
        )
        return jnp.minimum(nearest_related, self.error(answers, expected)) - nearest_other

    def rivals(self, outputs: int) -> int:
        return 2

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b 2"]:
        """Returns the margins of a drift and of a changed neighbour.

        The drift counts as a chord between unit vectors, which unlike 1 − cos is not flat at the seed.
        """
        chord, lead = (
            self.attack_loss(trace, expected),
            self._measure_lead(self.answers(trace), expected, max_gap),
        )
        return jnp.stack([chord - jnp.sqrt(2.0 * max_gap), lead], axis=1)

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        # The chord has no direction at the seed itself. A slight offset of the seed gives it one.
        offset = np.resize(np.array([1e-6, -1e-6], np.float32), expected.answer.shape[1])
        seed = expected._replace(answer=lax.stop_gradient(expected.answer) + offset[None])
        return jnp.sqrt(2 * self.error(self.answers(trace), seed) + 1e-30)

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        answers = self.answers(trace)
        drifts = self.error(answers, expected) > max_gap * (1 + 10 * tie) + _SAME / 100
        return drifts | (self._measure_lead(answers, expected, max_gap) > tie * max_gap + _SAME)

    def find_usurper(self, judged: JudgedAnswer) -> int | None:
        """Returns the row of the data that lies nearer to a finding than its own seed does, if one does."""
        gallery = judged.expected.calibration
        if not (gallery.rows != judged.row).any():
            return None
        place = gallery.find_nearest(judged.got, judged.row)
        is_nearer = 1 - judged.got @ gallery.vectors[place] < judged.measure_error(self) - _SAME
        return int(gallery.rows[place]) if is_nearer else None

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        said, row = f"a drift of {judged.measure_error(self):.2g}", self.find_usurper(judged)
        nearest = "" if row is None else f", nearest to row {judged.data.first_row + row}"
        return "the seed's embedding", said + nearest

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        if self.find_usurper(judged) is None:
            return "the seed's embedding", "one that has drifted"
        return "the seed as nearest neighbour", "another row"


@dataclass(frozen=True)
class PooledEmbeddings(Embeddings, registered=False):
    """Judges a text by the mean of the vectors that a model gives its tokens, or by the first of them."""

    pooling: str = MEAN
    padding: int = NO_TOKEN

    @property
    def answers_each_token(self) -> bool:
        return True

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2

    def _pool(
        self, states: Float[Any, "b values"], tokens: Int[Any, "b steps"]
    ) -> Float[Array, "b features"]:
        """Returns the sum of the states that count, which has the direction of their mean."""
        counts = tokens != self.padding
        counts &= (counts.cumsum(axis=1) == 1) | (self.pooling == MEAN)
        return jnp.where(counts[..., None], states.reshape(len(states), *self.shape), 0).sum(axis=1)

    def answers(self, trace: Trace) -> Float[Array, "b features"]:
        return _normalise(self._pool(trace.output, trace.tokens))

    def embed_rows(
        self, data: Dataset, rows: Int[np.ndarray, " rows"], predict: Predict
    ) -> Float[np.ndarray, "rows features"]:
        groups = np.array_split(
            rows, min(math.ceil(len(rows) * math.prod(self.shape) / _POOLED_VALUES), len(rows))
        )
        return np.concatenate([self._pool(predict(some), data.take(some)) for some in groups])
