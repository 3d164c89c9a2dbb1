"""Lets a user's oracle or task decide what fails, while findings keep the usual form of their task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import make_zeros
from jaxcov.core.domain import Domain
from jaxcov.core.motion import Motion
from jaxcov.core.plugins import name_function, require_shape
from jaxcov.data.dataset import Dataset
from jaxcov.graph.trace import Trace
from jaxcov.search.oracles import Expected, Margin, Oracle
from jaxcov.tasks.base import Task

_REFERENCE = "reference_output"  # the findings' column for what the user's oracle kept of each seed


def _estimate_rounding(output: Float[Array, "b outputs"]) -> Float[Array, "b outputs"]:
    """Returns the scale of each output's rounding. A probability near 0 or 1 has little, and a zero none."""
    are_shares = ((output >= 0) & (output <= 1)).all(axis=1, keepdims=True)
    size = jnp.where(are_shares, 4 * output * (1 - output), jnp.abs(output).max(axis=1, keepdims=True))
    return jnp.where(output == 0, 0, size)


class FunctionOracle(Oracle):
    """Asks a function of a seed's output and a changed input's. Its verdict must survive rounding."""

    function: Callable[..., Any] = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False, default=(-1,))  # of one output

    def own(self, traces: Sequence[Trace]) -> Float[Array, "b models outputs"]:
        return self.answers(traces)

    def _ask(
        self, seed_output: Float[Array, " outputs"], output: Float[Array, " outputs"]
    ) -> Bool[Array, ""]:
        verdict = self.function(seed_output.reshape(self.shape), output.reshape(self.shape))
        verdict = verdict.reshape(()) if getattr(verdict, "shape", None) == (1,) else verdict
        return require_shape(f"the oracle {name_function(self.function)}", "true or false", verdict, (), "b")

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        verdicts = []
        for index, trace in enumerate(traces):
            seed, output = expected[:, index], trace.output
            shift = margin[:, None] * _estimate_rounding(output) * jnp.sign(output - seed)
            tries = [jax.vmap(self._ask)(seed, each) for each in (output, output - shift, output + shift)]
            verdicts.append(jnp.stack(tries).all(axis=0))
        return jnp.stack(verdicts).any(axis=0)


class _InUsualForm(Oracle):
    """Reports answers as the `usual` oracle does."""

    usual: Oracle

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.usual.kind

    @property
    def moves(self) -> bool:
        return self.usual.moves

    def move(self, expected: Expected, motion: Motion) -> Expected:
        return self.usual.move(expected, motion)

    def answers(self, traces: Sequence[Trace], expected: Any = None) -> Shaped[Array, "b models ..."]:
        return self.usual.answers(traces, self.target(expected))

    def odd_model(self, answers: Shaped[np.ndarray, "b models ..."]) -> Int[np.ndarray, " b"]:
        return self.usual.odd_model(answers)


class CustomOracle(_InUsualForm):
    """Its expectation is a pair: the usual oracle's, and the `custom` one's."""

    custom: Oracle
    name: str = struct.field(pytree_node=False)
    reference: jax.ShapeDtypeStruct = struct.field(pytree_node=False)  # what `custom.own` gives for one row

    @classmethod
    def create(
        cls,
        name: str,
        custom: Oracle,
        usual: Oracle,
        subjects: Sequence[BoundModel],
        domain: Domain,
        data: Dataset,
    ) -> "CustomOracle":
        if isinstance(custom, FunctionOracle):
            custom = custom.replace(shape=subjects[0].graph.nodes[-1].shape or (1,))

        def keep(subjects: Sequence[BoundModel], x: Array, fixed: Any) -> Any:
            return custom.own([subject(x, fixed=fixed) for subject in subjects])

        rows = make_zeros((domain.view(data.take(slice(1))), data.take_fixed(slice(1))), 3)
        kept = jax.eval_shape(keep, subjects, *rows)
        shape = (3, *getattr(kept, "shape", ())[1:])
        require_shape(f"for 3 inputs `own` of the oracle {name}", "one array", kept, shape)
        return cls(usual, custom, name, jax.ShapeDtypeStruct(shape[1:], kept.dtype))

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.name

    def given(self, data: Dataset, outputs: int) -> Expected:
        blank = np.broadcast_to(np.zeros((), self.reference.dtype), (len(data), *self.reference.shape))
        knows = type(self.custom).given is not Oracle.given
        return self.usual.given(data, outputs), self.custom.given(data, outputs) if knows else blank

    def own(self, traces: Sequence[Trace]) -> Expected:
        return self.usual.own(traces), self.custom.own(traces)

    def expectation(self, traces: Sequence[Trace], given: Expected) -> Expected:
        return self.usual.expectation(traces, given[0]), self.custom.expectation(traces, given[1])

    def target(self, expected: Expected) -> Expected:
        return None if expected is None else self.usual.target(expected[0])

    def move(self, expected: Expected, motion: Motion) -> Expected:
        return self.usual.move(expected[0], motion), self.custom.move(expected[1], motion)

    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        return self.usual.columns(expected[0]) | {_REFERENCE: expected[1]}

    def stored(self, columns: Mapping[str, np.ndarray]) -> Expected:
        return self.usual.stored(columns), columns[_REFERENCE]

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        verdicts = self.custom.disagree(traces, margin, expected[1])
        return require_shape(f"the oracle {self.name}", "a flag for each input", verdicts, margin.shape, "b")


class MarginOracle(_InUsualForm):
    """An input fails once one of its task's margins is above 0, in any model."""

    max_gap: Any
    task: Task = struct.field(pytree_node=False)
    name: str = struct.field(pytree_node=False)

    def given(self, data: Dataset, outputs: int) -> Expected:
        return self.usual.given(data, outputs)

    def own(self, traces: Sequence[Trace]) -> Expected:
        return self.usual.own(traces)

    def expectation(self, traces: Sequence[Trace], given: Expected) -> Expected:
        return self.usual.expectation(traces, given)

    def disagree(self, traces: Sequence[Trace], margin: Margin, expected: Any = None) -> Bool[Array, " b"]:
        verdicts = []
        for trace in traces:
            margins = self.task.margins(trace, expected, self.max_gap)
            require_shape(
                f"the task {self.name}", "margins for each input", margins, (len(margin), None), "f"
            )
            size = jnp.abs(trace.logits if self.task.discrete else trace.output).max(axis=1)
            verdicts.append(margins.max(axis=1) > margin * jnp.maximum(size, 1))
        return jnp.stack(verdicts).any(axis=0)
