"""An output that continues a series: a horizon of steps, for one or more channels."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import CATEGORICAL_LOSS, FORECAST
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.domains import kinds
from jaxcov.data.labels import target_values
from jaxcov.graph.trace import Trace
from jaxcov.tasks.arrays import ArrayTask, ExpectedAnswer, JudgedAnswer, Predict

_PREDICTED_ROWS = 256  # whose forecasts show the scales, if there are no labels
_ALIKE = 3  # the steps of one channel differ in their deviations by less than this factor


class ChannelScales(NamedTuple):
    """Where each channel lies in a flat output, and how much it varies."""

    places: Int[Any, "horizon channels"]
    deviations: Float[Any, " channels"]

    def measure_errors(self, got: Float[Any, "b outputs"], right: Any) -> Float[Any, "b channels"]:
        """Returns each channel's RMSE over the horizon, in its deviations."""
        squares = ((got - right)[:, self.places] / self.deviations[None, None]) ** 2
        return (squares.mean(axis=1) + 1e-20) ** 0.5

    def measure_rises(
        self, got: Float[Any, "b outputs"], expected: ExpectedAnswer
    ) -> Float[Any, "b channels"]:
        before = self.measure_errors(expected.baseline, expected.answer)
        return self.measure_errors(got, expected.answer) - before


def _get_label_shape(data: Dataset) -> tuple[int, ...]:
    return () if data.y is None else data.y.shape[1:]


def _locate_channels(values: Float[np.ndarray, "rows outputs"], shapes: Any) -> Int[np.ndarray, "h channels"]:
    """Returns `ChannelScales.places`, by the first of the `shapes` that has two axes."""
    places = np.arange(values.shape[1], dtype=np.int32)
    for shape in shapes:
        if len(sizes := [size for size in shape if size > 1]) == 2:
            is_last = kinds.channel_axis(values.reshape(-1, *sizes))
            return places.reshape(sizes) if is_last else places.reshape(sizes).T
    deviations = values.std(axis=0)
    is_one_channel = max(deviations.max(), values.std()) <= _ALIKE * deviations.min() or not deviations.any()
    return places[:, None] if is_one_channel else places[None]


@dataclass(frozen=True)
class Forecast(ArrayTask):
    """An input fails if some channel's RMSE rises by over --max_gap of that channel's deviations.

    The error is measured from what really followed or, without labels, from the seed's own forecast. That
    forecast is the `baseline` of an expectation.
    """

    name = FORECAST
    needs = "a horizon of steps for one or more channels"
    measure = "scaled_rmse"
    score_is_share = False
    worst_score = 3.0
    reads_series = True
    foreign_loss = CATEGORICAL_LOSS
    gap = "a rise in a channel's RMSE, in its own deviations,"

    def suits(self, shape: tuple[int, ...]) -> bool:
        return sum(size > 1 for size in shape) <= 2

    def targets(self, data: Dataset, outputs: int | None) -> Float[np.ndarray, "rows outputs"]:
        values = target_values(data, outputs)
        ours, theirs = ([n for n in shape if n > 1] for shape in (_get_label_shape(data), self.shape))
        if len(ours) == len(theirs) == 2 and ours != theirs:
            raise InputError(f"the model forecasts in shape {self.shape}, but each label has {tuple(ours)}")
        return values

    def answers(self, trace: Trace) -> Float[Array, "b outputs"]:
        return trace.output

    def calibrate(self, data: Dataset, predict: Predict) -> ChannelScales:
        # Only the rows in use count, since a run that saves its data keeps no others.
        if data.y is None:
            values = predict(evenly_spaced(len(data), _PREDICTED_ROWS))
            values = values[np.isfinite(values).all(axis=1)].astype(float)
        else:
            values = target_values(data).astype(float)
        if not len(values):
            raise InputError("no row has a finite forecast; check the preprocessing")
        places = _locate_channels(values, (_get_label_shape(data), self.shape))
        deviations, sizes = values[:, places].std(axis=(0, 1)), np.abs(values[:, places]).max(axis=(0, 1))
        if not deviations.any():
            raise InputError("the forecasts do not vary over these rows, so their scale is unknown; add rows")
        # A channel that stands still is measured against its own size.
        return ChannelScales(places, np.where(deviations > 1e-6 * sizes, deviations, sizes + 1).astype("f"))

    def usual_gap(self, calibration: ChannelScales) -> float:
        return 0.5

    def error(self, answers: Float[Any, "b outputs"], expected: ExpectedAnswer) -> Float[Any, " b"]:
        return expected.calibration.measure_errors(answers, expected.answer).max(axis=1)

    def score(self, answers: Float[np.ndarray, "rows outputs"], targets: Any, calibration: Any) -> float:
        """Returns the RMSE in each channel's deviations. Always forecasting the mean scores 1."""
        return float(np.sqrt(np.square(calibration.measure_errors(answers, targets)).mean()))

    def given(self, data: Dataset, labelled: bool) -> ExpectedAnswer:
        blank = np.broadcast_to(np.float32(0), (len(data), math.prod(self.shape)))
        return super().given(data, labelled)._replace(baseline=blank)

    def hold_to(self, answers: Any, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        return given._replace(answer=given.answer if labelled else answers, baseline=answers)

    def _measure_sloped_errors(self, trace: Trace, expected: ExpectedAnswer) -> Float[Array, "b channels"]:
        # An RMSE has no direction where it is 0. A slight offset gives it one.
        scales = expected.calibration
        residuals = (trace.output - expected.answer)[:, scales.places] / scales.deviations[None, None]
        return jnp.sqrt(jnp.square(residuals + 1e-6).mean(axis=1) + 1e-20)

    def attack_loss(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return self._measure_sloped_errors(trace, expected).sum(axis=1)

    def rivals(self, outputs: int) -> int:
        return min((size for size in self.shape if size > 1), default=1)

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b channels"]:
        before = expected.calibration.measure_errors(expected.baseline, expected.answer)
        return self._measure_sloped_errors(trace, expected) - before - max_gap

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        scales = expected.calibration
        sizes = jnp.abs(trace.output)[:, scales.places].max(axis=1) / scales.deviations[None]
        # A channel may lie many deviations from 0, where the usual share of its size would hide a fault.
        slack = tie[:, None] * (1 + sizes / 10) + 1e-6
        return (scales.measure_rises(trace.output, expected) > max_gap + slack).any(axis=1)

    def find_worst_channel(self, judged: JudgedAnswer) -> tuple[int, float, float]:
        """Returns the channel whose error rose most, with that error for the seed and for the finding."""
        answer, baseline, scales = judged.expected
        before, after = scales.measure_errors(np.stack([baseline, judged.got]), answer[None])
        channel = int(np.nan_to_num(after - before, nan=np.inf).argmax())
        return channel, float(before[channel]), float(after[channel])

    def name_channel(self, judged: JudgedAnswer, channel: int) -> str:
        names, count = judged.data.forecast_channels or (), len(judged.expected.calibration.deviations)
        if len(names) == count:
            return names[channel]
        return f"channel {channel}" if count > 1 else "the series"

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        channel, before, after = self.find_worst_channel(judged)
        name = self.name_channel(judged, channel)
        return f"an error of {before:.2f} deviations in {name}", f"{after:.2f}"

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        channel, scales = self.find_worst_channel(judged)[0], judged.expected.calibration
        rose = (judged.got - judged.expected.baseline)[scales.places[:, channel]].mean() > 0
        return f"the forecast of {self.name_channel(judged, channel)}", "too high" if rose else "too low"
