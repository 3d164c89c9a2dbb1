"""Coverage as an `init` and an `update`, which run inside the caller's own compiled code."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxcov.backends.compiling import on_device
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.engine import cast_like
from jaxcov.core.errors import InputError
from jaxcov.core.inputs import FLOAT, narrow
from jaxcov.core.keywords import TrackerKeywords
from jaxcov.core.options import refuse_unknown
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.criterion import Criterion, Flags, State
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import FINITE, Probe
from jaxcov.coverage.tracker import CoverageResults
from jaxcov.data.loading import Data
from jaxcov.functional.batches import STORAGES, classify_storage, list_inputs, name_arrays
from jaxcov.functional.scaling import ADVICE, Divisor, infer_from_example, infer_without_example
from jaxcov.graph.model import Batches, Model
from jaxcov.graph.preprocessing import split_preprocessing
from jaxcov.importers.loading import Spec, load_model, open_model
from jaxcov.planning import inputs
from jaxcov.planning.profiling import (
    ProfileOptions,
    bind_criteria,
    fit_criteria,
    follow_profile,
    make_profile,
    open_profile,
)
from jaxcov.plugins.naming import accepts_plugins, blaming_plugins


class TrackerState(NamedTuple):
    """What a `CoverageTracker` has seen. Its shapes are fixed, so it can be the carry of a loop."""

    criteria: list[State]
    rows: Int[Array, ""]  # the valid ones so far,
    not_finite: Int[Array, ""]  # and those of them that were left out for a NaN or an infinity
    overflowed: Bool[Array, " criteria"]  # a batch did not fit
    misaligned: Bool[Array, " criteria"]  # a batch began within one of the criterion's groups
    low: Float[Array, " storages"]  # the least value of the inputs of each type,
    high: Float[Array, " storages"]  # and the greatest


class _Meter(PyTreeNode):
    """The fitted parts of a tracker, and its compiled update."""

    subject: BoundModel
    criteria: list[Criterion]
    origin: Float[ArrayLike, "..."]  # as `Domain.origin`
    means: list[Float[ArrayLike, "..."]]  # for each of `STORAGES`, since they make up for the origin
    names: tuple[str, ...] = struct.field(pytree_node=False)
    divisors: tuple[Divisor | None, ...] = struct.field(pytree_node=False)  # for each of `STORAGES`
    capacity: int = struct.field(pytree_node=False)
    features: tuple[str, ...] | None = struct.field(pytree_node=False)  # that a frame's columns must have

    def flatten(self, arrays: Mapping[str, Any]) -> tuple[Any, dict[str, Any], int]:
        """Returns what `Domain.view` would, the fixed inputs, and the number of the former's storage."""
        graph, layout = self.subject.graph, self.subject.layout
        known = {each.name: each for each in list_inputs(graph)}
        varied = [each.name for each in layout] or [graph.varied or "x"]
        for name, spec in graph.further.items():
            is_image = spec.dtype == FLOAT and not graph.with_varied_input(name).vocabulary
            if is_image and (arrays[name].dtype == np.uint8) != (name in dict(self.subject.divisors)):
                raise InputError(f"the input {name!r} is {arrays[name].dtype}; give an example= that is too")
        for name, spec in known.items():
            if not spec.fits(shape := arrays[name].shape[1:]):
                raise InputError(
                    f"the tracker takes {name!r} in rows of shape {spec.shape}, got {shape}; "
                    "if the model leaves a size open, example= sets it"
                )
        dtype = arrays[varied[0]].dtype
        if self.divisors[storage := STORAGES.index(classify_storage(dtype))] is None:
            raise InputError(f"nothing shows how the model takes inputs of type {dtype}; {ADVICE}")
        parts = [arrays[name] if layout else known[name].arrange(arrays[name]) for name in varied]
        # NumPy's 64-bit rows are centred before they are narrowed, or a timestamp would lose its seconds.
        xp = np if all(isinstance(each, np.ndarray) for each in (*parts, self.origin)) else jnp
        x = xp.hstack([part.reshape(len(part), -1) for part in parts]) - xp.reshape(self.origin, (1, -1))
        fixed = {name: own if isinstance(own, jax.Array) else narrow(own) for name, own in arrays.items()}
        return x.astype(np.float32), {name: fixed[name] for name in fixed if name not in varied}, storage

    def update(
        self, state: TrackerState, x: Array, fixed: dict[str, Array], valid: Flags, storage: int
    ) -> tuple[TrackerState, Flags]:
        subject, x, fixed = lax.stop_gradient((self.subject, x, fixed))
        divisor: Any = self.divisors[storage]
        subject = subject.replace(divide=divisor.value, mean=self.means[storage])
        probe = Probe.of(need for criterion in self.criteria for need in criterion.needs)
        reading = probe(subject(x, fixed=fixed))
        counts, updates, fits = valid & reading[FINITE], [], []
        for criterion, own in zip(self.criteria, state.criteria, strict=True):
            fits.append(criterion.has_room(own, counts.sum(dtype=jnp.int32)))
            updates.append(_add_rows(criterion, own, criterion.observe(reading), counts & fits[-1], valid))
        groups = np.array([criterion.group for criterion in self.criteria], np.int32)
        first = subject.layout[0].shape if subject.layout else x.shape[1:]
        raw = (x + jnp.reshape(self.origin, (1, -1)).astype(x.dtype))[:, : math.prod(first)]
        new = TrackerState(
            [own for own, _ in updates],
            state.rows + valid.sum(),
            state.not_finite + (valid & ~counts).sum(),
            state.overflowed | ~jnp.stack(fits),
            state.misaligned | ((state.rows % groups > 0) & valid.any()),
            state.low.at[storage].min(raw.min(where=counts[:, None], initial=np.inf)),
            state.high.at[storage].max(raw.max(where=counts[:, None], initial=-np.inf)),
        )
        return cast_like(new, state), jnp.stack([novel for _, novel in updates]).any(axis=0)


_update = jax.jit(_Meter.update, static_argnums=5)


def _add_rows(
    criterion: Criterion, state: State, seen: Any, counts: Flags, valid: Flags
) -> tuple[State, Flags]:
    if criterion.group == 1:
        return criterion.update(state, seen, counts)
    order = jnp.argsort(~valid, stable=True)  # so that masked rows take no place in a group
    state, novel = criterion.update(state, jax.tree.map(lambda rows: rows[order], seen), counts[order])
    return state, novel[order.argsort()]


def _load_without_example(spec: Spec, saved: Profile | None, settings: dict[str, Any]) -> inputs.Inputs:
    """Binds the model to constant rows, from which a job infers no scaling and no padding."""
    model = load_model(spec, output=settings.get("output"), **split_preprocessing(settings)[0])
    if saved and saved.origin.get("shape") and not model.graph.inputs:
        model = model.sized(tuple(saved.origin["shape"]))
    # Floats have 64 bits and are no flags, so that a standardised table is centred before it is narrowed.
    rows = {
        name: np.full((2, *shape), 0.5) if dtype == FLOAT else np.ones((2, *shape), dtype)
        for name, shape, dtype, _ in model.inputs
    }
    if saved and not model.sample_rate and not model.graph.inputs:
        padding = saved.origin.get("padding")
        if padding is not None or model.graph.vocabulary:
            settings = {"padding": "none" if padding is None else f"{padding:g}"} | settings
    data = rows if model.graph.inputs else next(iter(rows.values()))
    return inputs.load_inputs([model], data, None, settings, judged=False)


def _forget_divide(profile: Profile) -> Profile:
    """Returns the profile without the scaling of its images, which only the real inputs can be held to."""
    origin = dict(profile.origin)
    if origin["span"] or origin["eight_bit"]:
        scaling = {name: value for name, value in origin["preprocessing"].items() if name != "divide"}
        origin |= {"preprocessing": scaling, "span": None}
    return dataclasses.replace(profile, origin=origin)


def _require_padding(loaded: inputs.Inputs) -> None:
    """Refuses a model of tokens if later inputs might show that 0 pads, which nothing has so far."""
    data, is_known = loaded.data, loaded.inferred.domain.padding is not None
    if not loaded.subjects[0].graph.vocabulary or is_known or data.vocabulary or data.options.padding:
        return
    if all(x.all() for _, x in data.chunks()):
        raise InputError(
            f"nothing shows which token pads the inputs of {loaded.names[0]}; "
            "give the tracker padding=0, padding='none', or a padded example="
        )


@jax.tree_util.register_pytree_node_class
class CoverageTracker:
    """Measures coverage with pure functions over a state that the caller holds, as Optax does for updates.

    `init` and `update` run inside `jax.jit`, `jax.lax.scan` and `jax.vmap`. The tracker is a pytree, so it
    can be an argument of a jitted function as well as a constant of one.

    Inputs are scaled as `measure` scales them. A job infers that from its data, which a tracker has yet to
    see. It goes by `example`, else by `profile`, else by the model and the inputs' type. Where that leaves
    a doubt, `update` or `results` raises an error that asks for `example` or `divide`.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        criteria: One criterion or a list of them, by name or as objects, as `measure` takes them.
        profile: The training data, a `Profile` or its file, for criteria that need one.
        example: Some typical inputs, in any form that `measure` takes. They also fix open sizes.
        capacity: For criteria whose state grows, such as `tknp` and `cluster`: the most that their count
            may reach, plus one batch. By default there is room for some thousands.
        **keywords: Those of `measure` that concern the model and its inputs, such as `divide`, `mean`,
            `layers`, `padding` and `task`.

    Example:
        >>> import jax, jaxcov, numpy as np
        >>> x = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
        >>> tracker = jaxcov.CoverageTracker("lenet1", ["nc:t=0.25", "tknc:k=1"])
        >>> state, novel = jax.jit(tracker.update)(tracker.init(), x)
        >>> bool(novel[0]), tracker.results(state)["tknc:k=1"].total
        (True, 52)
    """

    @accepts_plugins
    def __init__(
        self,
        model: Spec,
        criteria: Any = "nc",
        *,
        profile: Any = None,
        example: Data | None = None,
        capacity: int = 0,
        **keywords: Unpack[TrackerKeywords],
    ) -> None:
        settings: dict[str, Any] = dict(keywords)
        preprocessing, others = split_preprocessing(settings)
        refuse_unknown(others, *inputs.GROUPS, ProfileOptions)
        if not isinstance(capacity, int | np.integer) or capacity < 0:
            raise InputError(f"capacity takes a whole number that is not negative, got {capacity!r}")
        profile, settings = follow_profile(profile, settings)
        saved = profile if isinstance(profile, Profile) else None
        shows_inputs = example is None and profile is not None and saved is None
        if example is None and not shows_inputs:
            loaded = _load_without_example(model, saved, settings)
            divisors = infer_without_example(loaded.models[0], saved)
            saved = saved and _forget_divide(saved)
        else:
            opened = open_model(model, **preprocessing)
            data: Any = profile if shows_inputs else example
            loaded = inputs.load_inputs([opened], data, None, settings, judged=False, training=shows_inputs)
            stated = bool(opened.preprocessing.divide)
            divisors = infer_from_example(loaded, stated=stated, profiled=profile is not None)
        _require_padding(loaded)
        if not (bound := bind_criteria(criteria, loaded.subjects[0])):
            raise InputError("no criterion was given")
        source = open_profile(loaded.data if shows_inputs else saved or profile, loaded, bound, settings)
        ready = fit_criteria(bound, make_profile(source, loaded, 0, list(bound.values())))
        (subject,), domain = loaded.subjects, loaded.inferred.domain
        values = [divisors[storage].value if storage in divisors else 1.0 for storage in STORAGES]
        origin = next(iter(domain.parts), domain).origin
        features = loaded.data.features or (saved and saved.origin.get("features"))
        self._meter = _Meter(
            *on_device((subject, list(ready.values()))),
            np.asarray(domain.origin),
            on_device([subject.mean + (origin / subject.divide - origin / value) for value in values]),
            tuple(ready),
            tuple(map(divisors.get, STORAGES)),
            int(capacity),
            None if settings.get("renamed_columns") or not features else tuple(features),
        )

    def tree_flatten(self) -> tuple[tuple[_Meter], None]:
        return (self._meter,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[_Meter]) -> Self:
        tracker = object.__new__(cls)
        (tracker._meter,) = children
        return tracker

    def init(self) -> TrackerState:
        """Returns the state of a test suite without inputs."""
        meter = self._meter
        with jax.ensure_compile_time_eval():
            states = [criterion.reserve(criterion.init(), meter.capacity) for criterion in meter.criteria]
        flags, extremes = np.zeros(len(states), bool), np.full(len(STORAGES), np.inf, np.float32)
        state: Any = states, np.int32(0), np.int32(0), flags, flags, extremes, -extremes
        return TrackerState(*jax.tree.map(jnp.array, state))

    def update(
        self, state: TrackerState, x: Batches, valid: ArrayLike | None = None, *, model: Model | None = None
    ) -> tuple[TrackerState, Bool[Array, " rows"]]:
        """Adds a batch to the coverage. No gradient flows through it.

        Args:
            state: What `init`, `update` or `merge` returned.
            x: A batch of raw inputs or, for a model with several, a dictionary with a batch of each.
            valid: A flag for each row. The others, such as the filling of a last batch, do not count.
            model: The tracker's model with other weights, such as those of this step of a training.

        Returns:
            The new state, and for each row whether it was the first to reach something under any criterion.
            A row on which the model gives a NaN or an infinity is only counted, in `state.not_finite`.
        """
        meter = self._meter
        if model is not None:
            own, given = (jax.tree.map(jnp.shape, getattr(m, "params", None)) for m in (meter.subject, model))
            if own != given:
                raise InputError("model= takes a Model with the layers of the tracker's, and any weights")
            meter = meter.replace(subject=meter.subject.replace(params=model.params))
        rows, fixed, storage = meter.flatten(name_arrays(meter.subject.graph, x, meter.features))
        flags = jnp.ones(len(rows), bool) if valid is None else jnp.asarray(valid)
        if flags.shape != (len(rows),) or flags.dtype != bool:
            raise InputError(
                f"valid takes {len(rows):,} booleans, one a row, got {flags.dtype} {flags.shape}"
            )
        with blaming_plugins():
            return _update(meter, state, rows, fixed, flags, storage)

    def merge(self, state: TrackerState, other: TrackerState) -> TrackerState:
        """Returns the state of two suites together. It can be traced, unless a criterion's state grows.

        Args:
            state: The state of one suite.
            other: That of another. A criterion that depends on the order takes its inputs after the first's.
        """
        meter, is_traced = self._meter, any(isinstance(s.rows, jax.core.Tracer) for s in (state, other))
        for name, criterion in zip(meter.names, meter.criteria, strict=True):
            if criterion.grows and is_traced:
                raise InputError(f"the state of {name} may grow in a merge, so merge it outside jax.jit")
        each = zip(meter.criteria, state.criteria, other.criteria, strict=True)
        merged = TrackerState(
            [criterion.merge(ours, theirs) for criterion, ours, theirs in each],
            state.rows + other.rows,
            state.not_finite + other.not_finite,
            state.overflowed | other.overflowed,
            state.misaligned | other.misaligned,
            jnp.minimum(state.low, other.low),
            jnp.maximum(state.high, other.high),
        )
        return cast_like(merged, state)

    def _check(self, state: TrackerState) -> None:
        meter, tokens = self._meter, self._meter.subject.graph.vocabulary
        for storage, divisor, low, high in zip(STORAGES, meter.divisors, state.low, state.high, strict=True):
            if tokens and (low < 0 or high >= tokens):
                raise InputError(
                    f"the tokens run from {low:g} to {high:g}, but the model knows 0 to {tokens - 1}"
                )
            if divisor and low <= high:
                divisor.check(storage, float(low), float(high))
        for index, (name, criterion) in enumerate(zip(meter.names, meter.criteria, strict=True)):
            if state.overflowed[index]:
                raise InputError(
                    f"the state of {name} ran out of room; make the tracker with a larger capacity. "
                    f"For these inputs capacity={int(state.rows)} is enough"
                )
            if state.misaligned[index]:
                raise InputError(
                    f"{name} takes rows in groups of {criterion.group}, so every batch but the last "
                    f"needs a multiple of {criterion.group} valid rows"
                )
        if state.rows and state.not_finite == state.rows:
            raise InputError("the model gives a NaN or an infinity on every row")

    def results(self, state: TrackerState) -> CoverageResults:
        """Returns the coverage, as `measure` does: one result for each criterion, by position or by name.

        It runs on the host, outside `jax.jit`. It raises an `InputError` in place of a figure that could be
        wrong: if a state ran out of room, or if the inputs' values do not suit the scaling.

        Args:
            state: The state of one suite. Of those that `jax.vmap` has stacked, take one, or merge them.
        """
        if isinstance(state.rows, jax.core.Tracer) or np.ndim(state.rows):
            raise InputError("results takes one state, outside jax.jit; index or merge those from jax.vmap")
        self._check(state := jax.device_get(state))
        each = zip(self._meter.criteria, state.criteria, self._meter.names, strict=True)
        return CoverageResults(criterion.value(own, name) for criterion, own, name in each)
