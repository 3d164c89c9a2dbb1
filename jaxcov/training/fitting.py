"""The loop of gradient descent."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from jaxcov.backends.batches import reuse_scratch
from jaxcov.backends.compiling import backend, kernel, on_device
from jaxcov.backends.cpu.rules import lower, pack
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.domain import Batch, Domain
from jaxcov.core.errors import InputError, choose
from jaxcov.core.options import LIMIT, NAME, POSITIVE, SEED, Options, option, whole
from jaxcov.core.task_names import NEXT_TOKEN, NO_TOKEN
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.model_builder import with_input
from jaxcov.graph.module import GraphModule, Params
from jaxcov.graph.ops import Dense
from jaxcov.graph.trace import Trace
from jaxcov.graph.tying import WeightTying
from jaxcov.tasks.unmasked import reads_padding
from jaxcov.training import batches
from jaxcov.training.batches import Examples, Sample

# Each with its default learning rate. DeepXplore's models were trained with Keras's Adadelta.
_OPTIMIZERS: dict[str, tuple[Callable[[Any], optax.GradientTransformation], float]] = {
    "adam": (optax.adam, 1e-3),
    "adadelta": (functools.partial(optax.adadelta, rho=0.95, eps=1e-8), 1.0),
    "sgd": (functools.partial(optax.sgd, momentum=0.9), 1e-2),
}
# The share of the learning rate, from the share of the training that is done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: min(done / 0.02, (1 + math.cos(math.pi * done)) / 2),
}


@dataclass(frozen=True)
class DescentOptions(Options):
    epochs: int = option(whole(1), 10, "Passes over the data.")
    batch_size: int = option(whole(1), 64, "Rows in one step.")
    optimizer: str = option(NAME, "adam", f"One of {', '.join(_OPTIMIZERS)}.")
    learning_rate: float | None = option(
        POSITIVE, None, "By default 0.001 for adam, 1 for adadelta, 0.01 for sgd."
    )
    schedule: str = option(
        NAME, "constant", "constant, or cosine: the rate rises for 2% of the steps, and then falls to 0."
    )
    clip_norm: float | None = option(
        LIMIT, None, "Scales down a gradient longer than this. By default 1 for a recurrent model, else inf."
    )


@dataclass(frozen=True)
class TrainOptions(DescentOptions):
    sampled_tokens: int | None = option(
        whole(1),
        None,
        "Speeds up a language model: a step scores its own targets and at least this many other tokens.",
    )
    classes: int | None = option(
        whole(2), None, "Outputs of a zoo classifier. By default the largest label plus 1."
    )
    seed: int = option(SEED, 0, "Decides the initial weights, the order of rows, and dropout.")


def _loss(subject: BoundModel, trace: Trace, y: Shaped[Array, "b ..."]) -> tuple[Array, Array]:
    """The mean over the rows, and the share of them that is classified correctly."""
    task = subject.meaning
    right = (
        (task.answers(trace) == y).reshape(len(y), -1).all(axis=1).mean() if task.discrete else jnp.zeros(())
    )
    return task.training_loss(trace, y), right


def _narrowed(subject: BoundModel, sample: Sample) -> BoundModel:
    """With a last layer that scores the sample's tokens alone."""
    assert subject.decoder
    name, count = subject.graph.nodes[-1].name, len(sample.tokens)
    w = {key: weight[..., sample.tokens] for key, weight in subject.params[name].items()}
    return subject.replace(
        graph=with_input(subject.graph.with_ops({name: Dense(count)}), subject.graph.input_shape),
        params={**subject.params, name: w | {"bias": w.get("bias", 0) + sample.log_weights}},
        decoder=subject.decoder._replace(tokens=count),
    )


@functools.cache
def _step(optimizer: str, clip: float, per_row: float, inference: bool) -> Callable[..., Any]:
    """`per_row` is the mean number of targets in a row."""

    def step(
        subject: BoundModel,
        state: Any,
        rate: float,
        key: PRNGKeyArray,
        x: Batch,
        y: Array,
        sample: Sample | None,
        restraint: WeightTying | None = None,
    ) -> tuple[Params, Any, PRNGKeyArray, Float[Array, " 2"]]:
        key, dropout = jax.random.split(key)

        def loss(params: Params) -> tuple[Array, tuple[Array, Params]]:
            own = subject.replace(params=params)
            own = _narrowed(own, sample) if sample else own
            taught = own.decoder and own.decoder.taught(y, own.graph.nodes[-1].shape[0])
            frozen = () if restraint is None else restraint.find_frozen_layers(own.graph)
            module = GraphModule(
                lower(own.graph, backend(), len(x)), training=not inference, frozen=frozen, taught=taught
            )
            variables = {"params": pack(module.graph, own.params)}
            trace, changed = module.apply(
                variables, own.preprocess(x), rngs={"dropout": dropout}, mutable="statistics"
            )
            value, accuracy = _loss(own, own.presented(trace), y)
            return value / per_row, (accuracy, changed.get("statistics", {}))

        (value, (accuracy, statistics)), gradient = jax.value_and_grad(loss, has_aux=True)(subject.params)
        gradient = gradient if restraint is None else restraint(gradient)
        if clip < math.inf:
            gradient = optax.clip_by_global_norm(clip).update(gradient, optax.EmptyState())[0]
        updates, state = _OPTIMIZERS[optimizer][0](rate).update(gradient, state, subject.params)
        params: Params = {
            name: {**w, **statistics.get(name, {})}
            for name, w in optax.apply_updates(subject.params, updates).items()
        }
        params = params if restraint is None else restraint.projected(params)
        return params, state, key, jnp.stack([value, accuracy])

    return step


@functools.cache
def _kernel(step: Callable[..., Any], recurrent: bool, threaded: bool, together: bool) -> Callable[..., Any]:
    def side_by_side(subject: BoundModel, state: Any, active: Bool[Array, " runs"], *rest: Any) -> Any:
        def one(
            params: Params, state: Any, active: Array, rate: float, key: PRNGKeyArray, *batch: Any
        ) -> Any:
            new = step(subject.replace(params=params), state, rate, key, *batch)[:3]
            return jax.tree.map(functools.partial(lax.select, active), new, (params, state, key))

        return jax.vmap(one)(subject.params, state, active, *rest)

    chosen = side_by_side if together else step
    # The options that suit lowered convolutions slow a recurrent layer's gradient by up to a third.
    return jax.jit(chosen, donate_argnums=1) if recurrent else kernel(chosen, threaded=threaded, donate=(1,))


def _check_sampling(subject: BoundModel) -> None:
    last = subject.graph.nodes[-1]
    if subject.task != NEXT_TOKEN or not isinstance(last.op, Dense) or last.tied:
        raise InputError("--sampled_tokens is for a language model that ends in a dense layer")


class Start(NamedTuple):
    params: Params
    examples: Examples
    seed: int  # decides the order of rows, and dropout


class _Batch(NamedTuple):
    epoch: int
    of: int  # batches in its epoch
    length: int
    rate: float
    x: Float[np.ndarray, "b values"]
    y: Rows
    sample: Sample | None


class Trainer:
    """Trains one graph on one data set. If it is `threaded`, each core runs a training of its own.

    With `inference` the graph runs as in inference: with its stored statistics, and without dropout.
    """

    def __init__(
        self,
        subject: BoundModel,
        domain: Domain,
        data: Dataset,
        options: TrainOptions,
        *,
        any_length: bool = False,
        per_row: float = 1.0,
        threaded: bool = False,
        restraint: WeightTying | None = None,
        inference: bool = False,
    ) -> None:
        make, usual_rate = choose("--optimizer", options.optimizer, _OPTIMIZERS)
        self._schedule = choose("--schedule", options.schedule, _SCHEDULES)
        if options.sampled_tokens:
            _check_sampling(subject)
        self.domain, self.data, self.options = domain, data, options
        self._rate, recurrent = options.learning_rate or usual_rate, bool(subject.graph.recurrent)
        self._init = jax.jit(make(self._rate).init)
        clip = options.clip_norm or (1.0 if recurrent else math.inf)
        step = _step(options.optimizer, clip, per_row, inference)
        self._kernel = functools.partial(_kernel, step, recurrent, threaded)
        self._subject, self._restraint = on_device((subject.replace(params={}), restraint))
        self._sized = functools.cache(
            lambda n: with_input(subject.graph, (n, *subject.graph.input_shape[1:]))
        )
        # A mean for each feature is stored for the full length.
        cut = (
            any_length
            and not reads_padding(subject.graph)
            and domain.padding is not None
            and subject.mean.size == subject.std.size == 1
        )
        self.extents = batches.extents(data, domain) if cut else None
        reuse_scratch()

    def rate(self, done: float) -> float:
        """When this share of the training is done."""
        return self._rate * self._schedule(done)

    def _batches(self, start: Start) -> Iterator[_Batch]:
        examples, options, rng = start.examples, self.options, np.random.default_rng(start.seed)
        (full, *rest), size = self._subject.graph.input_shape, min(options.batch_size, len(self.data))
        groups = {full: np.arange(len(examples.rows))}
        if self.extents is not None:
            groups = batches.buckets(self.extents[examples.rows], size)
        for number in range(options.epochs):
            work = batches.epoch(groups, size, rng)
            for done, (length, places) in enumerate(work):
                x = examples.inputs(self.data, self.domain, places)[:, : length * math.prod(rest)]
                y, sample = examples.y[places], None
                if options.sampled_tokens:
                    tokens = self._subject.graph.nodes[-1].shape[1]
                    sample, y = batches.sampled(y[:, :length], tokens, options.sampled_tokens, rng)
                rate = self.rate((number + (done + 0.5) / len(work)) / options.epochs)
                yield _Batch(number + 1, len(work), length, rate, x, y, sample)

    def descent(self, params: Params, seed: int) -> Callable[..., tuple[Params, Float[np.ndarray, " 2"]]]:
        """A function that learns from one more batch, and gives the weights, and its loss and accuracy."""
        params, key, step = on_device(params), jax.random.key(seed), self._kernel(False)
        state = self._init(params)

        def learn(
            rate: float, x: np.ndarray, y: Rows, sample: Sample | None = None, length: int | None = None
        ) -> tuple[Params, Float[np.ndarray, " 2"]]:
            nonlocal params, state, key
            graph = self._subject.graph if self.extents is None else self._sized(length)
            subject = self._subject.replace(params=params, graph=graph)
            params, state, key, scores = step(subject, state, rate, key, x, y, sample, self._restraint)
            return params, np.asarray(scores)

        return learn

    def steps(self, start: Start) -> Iterator[tuple[_Batch, Params, Float[np.ndarray, " 2"]]]:
        """After each batch the weights, and its loss and accuracy."""
        learn = self.descent(start.params, start.seed)
        for batch in self._batches(start):
            yield batch, *learn(batch.rate, batch.x, batch.y, batch.sample, batch.length)

    def together(self, starts: Sequence[Start]) -> Iterator[Params]:
        """After each step the weights of all, stacked. One with fewer rows idles once it is done."""
        params = on_device(jax.tree.map(lambda *each: np.stack(each), *(start.params for start in starts)))
        state, step = jax.vmap(self._init)(params), self._kernel(True)
        key = jax.vmap(jax.random.key)(np.array([start.seed for start in starts], np.uint32))
        for now in itertools.zip_longest(*map(self._batches, starts)):
            spare, active = next(filter(None, now)), np.array([batch is not None for batch in now])
            rate, x, y = (
                np.stack([getattr(batch or spare, part) for batch in now]) for part in ("rate", "x", "y")
            )
            subject = self._subject.replace(params=params)
            params, state, key = step(subject, state, active, rate.astype(np.float32), key, x, y, None)
            yield jax.block_until_ready(params)


def fit(
    subject: BoundModel,
    domain: Domain,
    data: Dataset,
    y: Rows,
    options: TrainOptions,
    terminal: Terminal,
    *,
    any_length: bool = False,
    restraint: WeightTying | None = None,
) -> Params:
    per_row = max(float((y != NO_TOKEN).sum()) / len(y), 1.0) if subject.decoder else 1.0
    trainer = Trainer(
        subject, domain, data, options, any_length=any_length, per_row=per_row, restraint=restraint
    )
    steps = trainer.steps(Start(subject.params, Examples(np.arange(len(data)), y), options.seed))
    for first, params, scores in steps:
        totals = scores.astype(float)
        with terminal.progress("batches", first.of) as show:
            for done in range(1, first.of):
                _, params, scores = next(steps)
                totals += scores
                show(done, f"epoch {first.epoch}")
        loss, accuracy = totals / first.of
        if not math.isfinite(loss):
            raise InputError(
                f"the loss is not finite in epoch {first.epoch}; "
                "lower --learning_rate, or scale the inputs with --divide or --std"
            )
        terminal.say(
            f"epoch {first.epoch}: loss {loss:.4g}"
            + " per token" * bool(subject.decoder)
            + f", training accuracy {accuracy:.1%}" * subject.meaning.discrete
        )
    return jax.device_get(params)
