"""The base of tasks whose answer is a whole array, such as a mask, some boxes or an embedding."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.tasks.base import Task

# Runs the first model on some rows of the data, and returns its flat outputs.
Predict = Callable[[Int[np.ndarray, " rows"]], Float[np.ndarray, "rows outputs"]]

_ROUNDING = 1e-6  # by which two evaluations of one error may differ


class ExpectedAnswer(NamedTuple):
    """What the changes to each seed are held to. A task's methods receive it as `expected`."""

    answer: Shaped[Any, "b ..."]  # the label or, without one, the answer to the seed
    baseline: Any  # an array of rows: by default the seed's own error
    calibration: Any = None  # what `ArrayTask.calibrate` gave, which all rows share


class JudgedAnswer(NamedTuple):
    """One model's answer to one finding, on the host. No array has a batch axis."""

    got: np.ndarray
    expected: ExpectedAnswer
    data: Dataset
    row: int  # the seed's, counted from the first of `data`

    def measure_error(self, task: "ArrayTask") -> float:
        answer, baseline, calibration = self.expected
        batch = ExpectedAnswer(answer[None], np.asarray(baseline)[None], calibration)
        return float(task.error(self.got[None], batch)[0])


@dataclass(frozen=True)
class ArrayTask(Task):
    """A task under which an input fails once its `error` lies more than --max_gap above its seed's.

    A subclass defines `suits`, `answers`, `error`, `attack_loss`, `targets`, `usual_gap` and `score`.
    `search.array_oracles` then serves it in every method. Its picture in the report is drawn by the module of
    `reporting.pictures` that has its name.
    """

    structured = True
    needs: ClassVar[str] = ""  # the output that it reads, in words
    measure: ClassVar[str] = ""  # the name of its clean score
    score_is_share: ClassVar[bool] = True  # so higher is better, and --min_accuracy applies
    worst_score: ClassVar[float] = math.inf  # or else the error beyond which a model must be fed wrongly
    least_score: ClassVar[float] = 0.0  # the share below which the labels must be numbered otherwise
    held_to_labels: ClassVar[bool] = True  # or else the labels serve only the clean score
    forgives_seeds: ClassVar[bool] = True  # or else a seed whose error is above --max_gap is already failing
    moves: ClassVar[bool] = False  # the right answer moves with the image

    shape: tuple[int, ...] = ()  # of one output, which a trace holds flat

    def sized(self, shape: tuple[int, ...]) -> Self:
        if not self.suits(shape):
            raise InputError(f"--task={self.name} needs {self.needs}, but the model gives shape {shape}")
        return replace(self, shape=tuple(shape))

    def unflatten(self, values: Float[Any, "b outputs"]) -> Float[Any, "b ..."]:
        """Returns a trace's `output` or `logits` in the model's own shape."""
        return values.reshape(len(values), *self.shape)

    @abc.abstractmethod
    def error(self, answers: Shaped[Any, "b ..."], expected: ExpectedAnswer) -> Float[Any, " b"]:
        """Returns how far each answer lies from `expected.answer`, which may be a label or another answer."""

    @abc.abstractmethod
    def usual_gap(self, calibration: Any) -> float:
        """Returns the default of --max_gap."""

    @abc.abstractmethod
    def score(self, answers: Shaped[np.ndarray, "rows ..."], targets: np.ndarray, calibration: Any) -> float:
        """Returns one model's `measure` on clean rows."""

    def calibrate(self, data: Dataset, predict: Predict) -> Any:
        """Returns a pytree of what it learns once from the data. Kernels take that as an argument."""
        return None

    def given(self, data: Dataset, labelled: bool) -> ExpectedAnswer:
        """Returns what is known of each row before the model runs, in the shapes and types of `expect`."""
        baseline = np.zeros(len(data), np.float32)
        if labelled:
            return ExpectedAnswer(self.targets(data, math.prod(self.shape)), baseline)
        output: Any = jax.ShapeDtypeStruct((1, math.prod(self.shape)), np.float32)
        tokens = jax.ShapeDtypeStruct((1, math.prod(data.shape)), np.int32)
        like = jax.eval_shape(self.answers, Trace(output, output, {}, {}, {}, {}, heads={}, tokens=tokens))
        blank = np.broadcast_to(np.zeros((), like.dtype), (len(data), *like.shape[1:]))
        return ExpectedAnswer(blank, baseline)

    def expect(self, seed: Trace, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        """Completes what was `given` with the model's answer to the seed."""
        return self.hold_to(lax.stop_gradient(self.answers(seed)), given, labelled)

    def hold_to(self, answers: Any, given: ExpectedAnswer, labelled: bool) -> ExpectedAnswer:
        """Returns what is expected of a changed input, given the labels and these answers to its seed."""
        if not labelled:
            return given._replace(answer=answers)
        return given._replace(baseline=self.error(answers, given)) if self.forgives_seeds else given

    def move(self, expected: ExpectedAnswer, motion: Any) -> ExpectedAnswer:
        """Returns what is expected of seeds whose images have moved so."""
        return expected

    def _excess(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any) -> Float[Array, " b"]:
        return self.error(self.answers(trace), expected) - expected.baseline - max_gap

    def fails(self, trace: Trace, expected: ExpectedAnswer, max_gap: Any, tie: Any) -> Bool[Array, " b"]:
        """Tells which inputs fail. A verdict must survive a rounding of the outputs by the share `tie`."""
        return self._excess(trace, expected, max_gap) > tie + _ROUNDING

    def margins(self, trace: Trace, expected: Any, max_gap: Any) -> Float[Array, "b rivals"]:
        """Returns the excess of the error, with the slope of `attack_loss`.

        `auto` gives an attempt up when the value stops rising, so an error with wide plateaus needs another.
        """
        loss, excess = self.attack_loss(trace, expected), self._excess(trace, expected, max_gap)
        return (lax.stop_gradient(excess - loss) + loss)[:, None]

    def support(self, trace: Trace, expected: Any) -> Float[Array, " b"]:
        return -self.attack_loss(trace, expected)

    def training_loss(self, trace: Trace, targets: Shaped[Array, "b ..."]) -> Float[Array, ""]:
        raise InputError(f"jaxcov cannot train a model for --task={self.name}")

    def describe_finding(self, judged: JudgedAnswer) -> tuple[str, str]:
        """Returns what was expected and what the model answered, in a few words each."""
        before = float(jnp.ravel(judged.expected.baseline)[0])
        return f"an error of {before:.3g}", f"an error of {judged.measure_error(self):.3g}"

    def name_fault(self, judged: JudgedAnswer) -> tuple[str, str]:
        """Returns the same without figures. The report groups the findings for which these are equal."""
        return "the seed's answer", "another"
