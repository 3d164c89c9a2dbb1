"""Checks of a bound model on the rows of a job."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset, FixedInputs, evenly_spaced
from jaxcov.graph.model import Model
from jaxcov.graph.parity import as_source_takes, count_rows, jit_quickly

_SCANNED_VALUES = 2**22
_DIAGNOSED_ROWS, _NAMED_LAYERS = 8, 5


def _choose_telling_rows(data: Dataset, count: int) -> Int[np.ndarray, " rows"]:
    """Returns the rows with the least and greatest values, overall and by column, and rows from all over."""
    scanned = evenly_spaced(len(data), max(_SCANNED_VALUES // int(np.prod(data.shape)), count))
    x = data.take(scanned).reshape(len(scanned), -1)
    overall = [x.min(axis=1).argmin(), x.max(axis=1).argmax()]
    extremes = list(dict.fromkeys([*overall, *x.argmin(axis=0)[:count], *x.argmax(axis=0)[:count]]))
    extremes = extremes[: max(count // 2, len(overall))]
    return np.union1d(scanned[extremes], evenly_spaced(len(data), count - len(extremes)))


def check_parity(model: Model, subject: BoundModel, domain: Domain, data: Dataset) -> None:
    """Refuses a model that does not give what its PyTorch or Flax module gives on the preprocessed data."""
    original, graph = model.original, model.graph
    if original is None or (original.graph.with_varied_input(graph.varied), original.checksum) != (
        graph,
        model.checksum(),
    ):
        return
    rows = _choose_telling_rows(data, count_rows(graph))
    fed = subject.feed(jnp.asarray(domain.view(data.take(rows)), jnp.float32), data.take_fixed(rows))
    gaps = original.find_gaps(model.params, as_source_takes(graph, fed))
    if gaps.any():
        raise InputError(
            f"{model.name} cannot be tested: on {data.describe_row(int(rows[gaps.argmax()]))} the outputs of "
            f"its import differ from its own by {gaps.max():.2g}. An operation of it is translated wrongly "
            "for such values, or needs more precision than float32 has"
        )


@jit_quickly
def _find_finite(
    subject: BoundModel, x: jnp.ndarray, fixed: FixedInputs
) -> tuple[jnp.ndarray, dict[str, jnp.ndarray]]:
    trace = subject(x, fixed=fixed)
    alone = {name: trace._replace(layers={name: value}).neurons() for name, value in trace.layers.items()}
    layers = {name: jnp.isfinite(neurons).all(axis=1) for name, neurons in alone.items()}
    return jnp.isfinite(trace.logits).all(axis=1), layers


def check_neurons(
    name: str,
    subject: BoundModel,
    domain: Domain,
    data: Dataset,
    uncounted: Int[np.ndarray, " rows"],
    tried: int,
) -> None:
    """Refuses a model whose coverage would leave out rows that it answers, or all rows.

    `uncounted` are the rows of `data`, among so many `tried`, on which a neuron or an output is not finite.
    """
    if not len(uncounted):
        return
    rows = uncounted[evenly_spaced(len(uncounted), _DIAGNOSED_ROWS)]
    answered, finite = _find_finite(
        subject, jnp.asarray(domain.view(data.take(rows)), jnp.float32), data.take_fixed(rows)
    )
    if broken := [layer for layer in subject.layers if (answered & ~finite[layer]).any()]:
        row = int(rows[np.argmax(answered & ~finite[broken[0]])])
        more = f" and {len(broken) - _NAMED_LAYERS:,} more" if len(broken) > _NAMED_LAYERS else ""
        raise InputError(
            f"{name} answers {data.describe_row(row)}, but with a NaN or an infinity in the neurons of "
            f"{', '.join(map(repr, broken[:_NAMED_LAYERS]))}{more}, so its coverage cannot be measured; "
            "leave those layers out with --exclude_layers"
        )
    if len(uncounted) == tried:
        which = "every row" if tried == len(data) else f"each of the {tried:,} rows tried"
        raise InputError(f"{name} gives a NaN or an infinity on {which}")
