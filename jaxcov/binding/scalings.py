"""Tries a model on a sample under the usual scalings of its input, since a wrong one fails silently."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.backends.execution import ExecutionOptions
from jaxcov.backends.streaming import Pass, Stream
from jaxcov.binding.batch_size import default_batch_size
from jaxcov.binding.bind import bind
from jaxcov.binding.bound_model import BoundModel
from jaxcov.binding.domains import infer_alone
from jaxcov.binding.varying import find_bytes
from jaxcov.core.buffers import join_rows, take_rows
from jaxcov.core.domain import IMAGE, SERIES, TABLE, Batch, Domain
from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.data.dataset import Dataset, FixedInputs
from jaxcov.data.domains import robust
from jaxcov.graph.model import Model
from jaxcov.importers.units import takes_raw_values

Errors = Float[np.ndarray, " rows"]  # 0 or 1 for a discrete task, and else the squared error
Values = Float[np.ndarray, "b values"]
Feeding = Callable[[Values], Values]  # from the data to the model's input

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CAFFE_MEAN = (103.939, 116.779, 123.68)
_SCREENED_ACTIVATIONS, _FEWEST_ROWS, _MOST_ROWS = 4e7, 24, 1000
_SIGNIFICANT = 3.3  # standard deviations of a sign test
_USUAL_MARGINS = 0.3, 80.0  # between the two best logits of a trained classifier that is fed rightly


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """A `Preprocessing` to try, with a mean and a deviation for all values, each channel or each value."""

    divide: float
    mean: Any = 0.0
    std: Any = 1.0
    bgr: bool = False
    what: str = ""  # in words, if the numbers are too many to print

    def __call__(self, x: Values) -> Values:
        x = x.reshape(len(x), -1, 3)[..., ::-1].reshape(x.shape) if self.bgr else x
        mean, std = (np.tile(part, x.shape[1] // np.size(part)) for part in (self.mean, self.std))
        return ((x / self.divide - mean) / std).astype(np.float32)

    def advice(self) -> str:
        """Returns the flags that set it."""
        if self.what and np.size(self.mean) > 4:
            return f"{self.what}, which --mean and --std do with the numbers of its training data"
        # A mean needs the more digits the further it lies from 0 in deviations.
        digits = 4 + max(math.ceil(math.log10(np.max(np.abs(self.mean) / self.std) + 1)) - 1, 0)
        mean, std = (
            ",".join(f"{value:.{digits}g}" for value in np.ravel(part)) for part in (self.mean, self.std)
        )
        return f"--divide={self.divide:.6g} --mean={mean} --std={std} --{'bgr' if self.bgr else 'nobgr'}"


class Predictions(NamedTuple):
    answers: Shaped[Any, "b ..."]
    logits: Float[Any, "b scores"]
    output: Float[Any, "b outputs"]


class _PredictionPass(Pass):
    subject: BoundModel

    def observe(self, batch: tuple[Batch, FixedInputs]) -> Predictions:
        x, fixed = batch
        trace = self.subject(x, fixed=fixed)
        task = self.subject.meaning
        kept = slice(0 if task.structured else None)  # nothing reads those, which are large
        return Predictions(task.answers(trace), trace.logits[:, kept], trace.output[:, kept])


def _is_clearly_lower(errors: Errors, others: Errors, *, discrete: bool) -> bool:
    """Tells whether the errors are lower than the others on more rows than chance allows, and by much."""
    wins, losses = np.count_nonzero(errors < others), np.count_nonzero(others < errors)
    gain = others.mean() - errors.mean()
    large = gain >= others.mean() / (5 if discrete else 2)
    return bool(large and wins - losses > _SIGNIFICANT * math.sqrt(wins + losses))


class ScalingTrial:
    """Runs one model on a fixed sample of rows, under any scaling, with one compiled kernel."""

    def __init__(self, subject: BoundModel, domain: Domain, data: Dataset, screened: int = 0) -> None:
        self.task, self.domain, self.data = subject.meaning, domain, data
        affordable = _SCREENED_ACTIVATIONS / subject.graph.activations
        self.screened = screened or int(min(max(affordable, _FEWEST_ROWS), 256))
        self.rows: Int[np.ndarray, " rows"] = np.random.default_rng(0).permutation(len(data))
        self.rows = self.rows[: min(8 * self.screened, _MOST_ROWS)]
        self.targets: Any = (
            None if data.y is None else self.task.targets(data, subject.graph.outputs)[self.rows]
        )
        self.in_use = Scaling(
            subject.divide, subject.mean + domain.origin / subject.divide, subject.std, subject.bgr
        )
        size = default_batch_size([subject], min(self.screened, len(data)), gradients=False)
        unscaled = subject.replace(divide=1.0, mean=np.zeros(1), std=np.ones(1), bgr=False, layers=())
        job = _PredictionPass(unscaled.lowered(size, gradients=False))
        like = self._feed(self.in_use, self.rows[:1])
        self._stream = Stream(job, like, ExecutionOptions().resolve(size), self.screened)
        self._known: dict[Feeding, Predictions] = {}

    def read_values(self, rows: Int[np.ndarray, " b"]) -> Values:
        """Returns these rows of the data, flat and in its own units."""
        return self.domain.arrange(self.data.take(rows)).astype(float)

    def _feed(self, scaling: Feeding, rows: Int[np.ndarray, " b"]) -> tuple[Values, FixedInputs]:
        return scaling(self.read_values(rows)), self.data.take_fixed(rows)

    def predict(self, scaling: Feeding, count: int = _MOST_ROWS) -> Predictions:
        """Returns the predictions for the sample's first rows. No row runs twice under one scaling."""
        known = self._known.get(scaling)
        rows = self.rows[len(known.answers) if known else 0 : count]
        if len(rows):
            new = self._stream.collect(lambda part: self._feed(scaling, rows[part]), len(rows))
            self._known[scaling] = join_rows([known, new]) if known else new
        return take_rows(self._known[scaling], slice(count))

    def errors(self, scaling: Feeding, count: int = _MOST_ROWS) -> Errors:
        return self.errors_of(self.predict(scaling, count).answers)

    def errors_of(self, answers: np.ndarray) -> Errors:
        targets = np.reshape(self.targets, (len(self.rows), -1))[: len(answers)].astype(float)
        apart = answers.reshape(len(answers), -1) - targets
        return (
            apart.any(axis=1) * 1.0
            if self.task.discrete
            else np.nan_to_num(np.square(apart).mean(axis=1), nan=np.inf)
        )

    def _constant_errors(self) -> Errors:
        """Returns the errors of the best answer that ignores the input."""
        targets = self.targets
        distinct, counts = np.unique(targets, axis=0, return_counts=True)
        best = distinct[counts.argmax()] if self.task.discrete else targets.mean(axis=0)
        return self.errors_of(np.broadcast_to(best, targets.shape))

    def beats(self, errors: Errors, others: Errors) -> bool:
        """Tells whether errors are clearly lower than the others, and than those of a constant answer."""
        discrete = self.task.discrete
        return (
            _is_clearly_lower(errors, others, discrete=discrete)
            and errors.mean() < 0.8 * self._constant_errors().mean()
        )

    def _usual_for_images(self, x: Values) -> Iterator[Scaling]:
        channels, domain = self.domain.shape[-1], self.domain
        in_unit_range = np.all(domain.low >= 0) and np.all(domain.high <= 1)
        top = 1.0 if in_unit_range else 255.0 if domain.grey_levels else float(np.max(domain.high))
        pixels = x.reshape(-1, channels) / top if top > 0 else x.reshape(-1, channels)
        mean, std = pixels.mean(axis=0), np.maximum(pixels.std(axis=0), 1e-6)
        if top <= 0 or np.any(domain.low < 0):  # scaled already, and perhaps twice
            yield Scaling(1, mean * max(top, 1e-6), std * max(top, 1e-6), what="standardising each channel")
            return
        yield from (Scaling(top), Scaling(top, 0.5, 0.5), Scaling(top, 0.5), Scaling(top, mean))
        yield from (
            Scaling(top, mean, std, what="standardising each channel"),
            Scaling(top / 255, 255 * mean),
        )
        yield Scaling(top / 255)
        if channels == 3:
            yield from (Scaling(top, *_IMAGENET), Scaling(top / 255, _CAFFE_MEAN, bgr=True))
            if np.size(self.in_use.mean) == np.size(self.in_use.std) == 1:
                yield dataclasses.replace(self.in_use, bgr=not self.in_use.bgr)

    def usual(self) -> Iterator[Scaling]:
        """Yields the scalings that are usual for this kind of data."""
        x = self.read_values(self.rows[: self.screened if self.domain.kind == IMAGE else None])
        yield Scaling(1)
        if self.domain.kind == IMAGE:
            yield from self._usual_for_images(x)
            return
        each = "column" if self.domain.kind == TABLE else "channel"
        if self.domain.kind == SERIES:
            x = x.reshape(-1, self.domain.shape[1]) if self.domain.shape[1] <= self.domain.shape[0] else x
        (mean, std), (low, high) = robust.moments(x), robust.extent(x)
        yield Scaling(1, mean, np.where(std > 0, std, 1), what=f"standardising each {each}")
        if len(numeric := np.flatnonzero((low != 0) | (high != 1))) not in (0, len(low)):
            flag = ~np.isin(np.arange(len(low)), numeric) | (std == 0)
            what = f"standardising each {each} that is no flag"
            yield Scaling(1, np.where(flag, 0, mean), np.where(flag, 1, std), what=what)
        yield Scaling(1, low, np.where(high > low, high - low, 1), what=f"mapping each {each} onto [0, 1]")
        if low.min() >= 0 and 1 < high.max() <= 255:
            yield from (Scaling(255), Scaling(float(high.max())))

    def find_better(self) -> tuple[Scaling, Errors, Errors] | None:
        """Returns a usual scaling that clearly beats the one in use, its errors, and those of that one."""
        screen = self.errors(self.in_use, self.screened).mean()
        x = self.read_values(self.rows[:_FEWEST_ROWS])
        others = (scaling for scaling in self.usual() if not np.array_equal(scaling(x), self.in_use(x)))
        tried = [(self.errors(scaling, self.screened).mean(), scaling) for scaling in others]
        ahead = sorted((pair for pair in tried if pair[0] < 0.85 * screen), key=lambda pair: pair[0])[:2]
        if not ahead:
            return None
        errors, best = min(
            ((self.errors(scaling), scaling) for _, scaling in ahead), key=lambda pair: pair[0].mean()
        )
        return (best, errors, now) if self.beats(errors, now := self.errors(self.in_use)) else None

    def has_usual_margins(self, scaling: Scaling) -> bool:
        """Tells whether a classifier is about as sure as trained ones are, which a factor of 255 spoils."""
        read = self.predict(scaling, self.screened)
        logits = read.logits
        if logits.ndim > read.answers.ndim:
            margins = np.diff(np.sort(logits, axis=1)[:, -2:], axis=1)
        else:
            margins = np.abs(logits)
        # A model that is fed too little gives every row the answer of its biases.
        varies = np.median(np.abs(logits - np.median(logits, axis=0)).max(axis=1)) > _USUAL_MARGINS[0] / 3
        return bool(
            _USUAL_MARGINS[0] < np.median(margins) < _USUAL_MARGINS[1] and (varies or len(logits) < 8)
        )


def move_padding(domain: Domain, x: Values) -> Values:
    """Moves the padding of each row from its end to its start, or the other way."""
    real = domain.real(x)
    shifts = np.where(real[:, 0], -1, 1) * (~real).sum(axis=1)
    return np.take_along_axis(x, (np.arange(domain.size)[None] + shifts[:, None]) % domain.size, axis=1)


def with_divisors(model: Model, data: Dataset) -> Model:
    """Settles how several inputs take bytes: grey levels are divided by 255, unless the model scales them."""
    if not (graph := model.graph).inputs:
        return model

    def find_divisor(name: str) -> float:
        is_image = infer_alone(data.part(name), graph, name).domain.grey_levels
        return (
            255.0 if is_image and not takes_raw_values(graph.with_varied_input(name), model.params) else 1.0
        )

    if model.preprocessing.divide is None and takes_raw_values(graph, model.params):
        model = model.with_preprocessing(divide=1)
    return model.changed(divisors=tuple((name, find_divisor(name)) for name in find_bytes(graph, data)))


def with_pixel_scale(model: Model, domain: Domain, data: Dataset, task: str) -> Model:
    """Settles --divide for floats from 0 to 255, which a model may take as they are or divided."""
    scaling, first = model.preprocessing, next(iter(domain.parts), domain)
    dtype = np.dtype(data.layout[0].dtype if domain.parts else data.x.dtype)
    if scaling.divide or model.span or not first.grey_levels or dtype.kind != "f":
        return model
    if max(map(abs, (*scaling.mean, *scaling.std))) > 2:  # they count in grey levels
        return model.with_preprocessing(divide=1)
    if scaling.mean != (0,) or scaling.std != (1,):
        return model.with_preprocessing(divide=255)
    if not (find_task(task).sequential or find_task(task).structured or domain.parts):
        trial, both = ScalingTrial(bind(model, domain, task), domain, data), (Scaling(255), Scaling(1))
        if data.y is not None:
            errors = [trial.errors(each) for each in both]
            for each, own, others in zip(both, errors, errors[::-1], strict=True):
                if _is_clearly_lower(own, others, discrete=trial.task.discrete):
                    return model.with_preprocessing(divide=each.divide)
        if trial.task.discrete and len(fitting := list(filter(trial.has_usual_margins, both))) == 1:
            return model.with_preprocessing(divide=fitting[0].divide)
    raise InputError(
        f"the images are floats from 0 to 255, and nothing shows how {model.name} takes them; "
        "give --divide=255 if it was trained on values from 0 to 1, or --divide=1 if on these"
    )
