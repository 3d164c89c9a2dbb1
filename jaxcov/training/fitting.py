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
from jaxtyping import Array, Float, Int, Integer, PRNGKeyArray, Shaped

from jaxcov.backends.batches import reuse_scratch
from jaxcov.backends.compiling import kernel, on_device
from jaxcov.backends.cpu.rules import pack
from jaxcov.backends.training import (
    count_steps_per_call,
    lower_for_training,
)
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import pad_rows, take_rows
from jaxcov.core.domain import Domain
from jaxcov.core.errors import InputError, choose
from jaxcov.core.options import LIMIT, NAME, POSITIVE, SEED, Options, one_of, option, whole
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.core.terminal import Terminal
from jaxcov.data.dataset import Dataset, FixedInputs, Rows
from jaxcov.graph.model_builder import with_input
from jaxcov.graph.module import GraphModule, Params
from jaxcov.graph.ops import Dense
from jaxcov.graph.ops.base import FULL_PRECISION, PRECISIONS, using_precision
from jaxcov.graph.trace import Trace
from jaxcov.graph.tying import WeightTying
from jaxcov.tasks.unmasked import reads_padding
from jaxcov.training import batches
from jaxcov.training.batches import Examples, Numbers, Sample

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
    precision: str = option(
        one_of(*PRECISIONS), FULL_PRECISION, f"Of the products in training: one of {', '.join(PRECISIONS)}."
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
    """Returns the mean over the rows, and the share of them that is classified correctly."""
    task = subject.meaning
    right = (
        (task.answers(trace) == y).reshape(len(y), -1).all(axis=1).mean() if task.discrete else jnp.zeros(())
    )
    return task.training_loss(trace, y), right


def _narrow(subject: BoundModel, sample: Sample) -> BoundModel:
    """Returns the model with a last layer that scores the sample's tokens alone."""
    assert subject.decoder
    name, count = subject.graph.nodes[-1].name, len(sample.tokens)
    w = {key: weight[..., sample.tokens] for key, weight in subject.params[name].items()}
    return subject.replace(
        graph=with_input(subject.graph.with_ops({name: Dense(count)}), subject.graph.input_shape),
        params={**subject.params, name: w | {"bias": w.get("bias", 0) + sample.log_weights}},
        decoder=subject.decoder._replace(tokens=count),
    )


class TrainState(NamedTuple):
    params: Params
    optimizer: Any
    key: PRNGKeyArray
    totals: Float[Any, " 2"]  # the sums of the batches' losses and accuracies


def take_totals(state: TrainState) -> tuple[Float[np.ndarray, " 2"], TrainState]:
    """Returns the state's totals, and the state with those set to 0."""
    return jax.device_get(state.totals), state._replace(totals=on_device(np.zeros(2)))


class TrainBatch(NamedTuple):
    rate: Float[Any, ""]
    x: Float[Any, "b values"]
    fixed: FixedInputs
    y: Shaped[Any, "b ..."]
    sample: Sample | None = None


class TrainBatches(NamedTuple):
    """The stacked batches of one call, all of one length. The first `count` are in use."""

    batches: TrainBatch
    count: Int[Any, ""]


_Model = tuple[BoundModel, WeightTying | None]  # without weights


@dataclass(frozen=True)
class _Descent:
    """The pure functions of one way to train."""

    optimizer: str
    clip: float
    per_row: float  # the mean number of targets in a row
    inference: bool

    def init(self, params: Params, seed: Integer[Array, ""]) -> TrainState:
        state = _OPTIMIZERS[self.optimizer][0](1.0).init(params)
        # Copies, since each call uses its state up.
        return TrainState(
            jax.tree.map(jnp.copy, params), state, jax.random.key(seed), jnp.zeros(2, np.float32)
        )

    def step(self, model: _Model, state: TrainState, batch: TrainBatch) -> TrainState:
        (subject, tying), (key, dropout) = model, jax.random.split(state.key)

        def loss(params: Params) -> tuple[Array, tuple[Array, Params]]:
            own = subject.replace(params=params)
            own = _narrow(own, batch.sample) if batch.sample else own
            taught = own.decoder and own.decoder.step_targets(batch.y, own.graph.nodes[-1].shape[0])
            frozen = () if tying is None else tying.find_frozen_layers(own.graph)
            graph = lower_for_training(own.graph, len(batch.x), own.precision)
            trace, changed = GraphModule(graph, not self.inference, frozen=frozen, taught=taught).apply(
                {"params": pack(graph, own.params)},
                own.feed(batch.x, batch.fixed),
                rngs={"dropout": dropout},
                mutable="statistics",
            )
            value, accuracy = _loss(own, own.presented(trace), batch.y)
            return value / self.per_row, (accuracy, changed.get("statistics", {}))

        with using_precision(subject.precision):
            (value, (accuracy, statistics)), gradient = jax.value_and_grad(loss, has_aux=True)(state.params)
        gradient = gradient if tying is None else tying(gradient)
        if self.clip < math.inf:
            gradient = optax.clip_by_global_norm(self.clip).update(gradient, optax.EmptyState())[0]
        optimizer = _OPTIMIZERS[self.optimizer][0](batch.rate)
        updates, moments = optimizer.update(gradient, state.optimizer, state.params)
        params: Params = {
            name: {**w, **statistics.get(name, {})}
            for name, w in optax.apply_updates(state.params, updates).items()
        }
        params = params if tying is None else tying.project(params)
        return TrainState(params, moments, key, state.totals + jnp.stack([value, accuracy], dtype=np.float32))

    def take_steps(self, model: _Model, state: TrainState, steps: TrainBatches) -> TrainState:
        def step(index: Any, state: TrainState) -> TrainState:
            return self.step(model, state, take_rows(steps.batches, index))

        return (
            step(0, state)
            if len(steps.batches.rate) == 1
            else lax.fori_loop(np.int32(0), steps.count, step, state)
        )

    def side_by_side(self, model: _Model, states: TrainState, steps: TrainBatches) -> TrainState:
        """Takes the steps of several trainings, which are stacked. One whose `count` is 0 stays as it is."""

        def one(state: TrainState, steps: TrainBatches) -> TrainState:
            new = self.take_steps(model, state, steps)
            return jax.tree.map(functools.partial(lax.select, steps.count > 0), new, state)

        return jax.vmap(one)(states, steps)


class _Kernels(NamedTuple):
    init: Callable[..., TrainState]
    take_steps: Callable[..., TrainState]


@functools.cache
def _make_kernels(descent: _Descent, recurrent: bool, threaded: bool, side_by_side: bool) -> _Kernels:
    init = jax.jit(jax.vmap(descent.init) if side_by_side else descent.init)
    steps = descent.side_by_side if side_by_side else descent.take_steps
    if recurrent:  # whose gradient the options that suit lowered convolutions slow by up to a third
        return _Kernels(init, jax.jit(steps, donate_argnums=1))
    return _Kernels(init, kernel(steps, threaded=threaded, donate=(1,)))


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _check_sampling(subject: BoundModel) -> None:
    last = subject.graph.nodes[-1]
    if not subject.meaning.predicts_next or not isinstance(last.op, Dense) or last.tied:
        raise InputError("--sampled_tokens is for a language model that ends in a dense layer")


class Start(NamedTuple):
    """The initial weights and the examples of one training."""

    params: Params
    examples: Examples
    seed: int  # decides the order of rows, and dropout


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
        tying: WeightTying | None = None,
        inference: bool = False,
    ) -> None:
        _, usual_rate = choose("--optimizer", options.optimizer, _OPTIMIZERS)
        self._schedule = choose("--schedule", options.schedule, _SCHEDULES)
        if options.sampled_tokens:
            _check_sampling(subject)
        self.domain, self.data, self.options = domain, data, options
        self._rate, recurrent = options.learning_rate or usual_rate, bool(subject.graph.recurrent)
        clip = options.clip_norm or (1.0 if recurrent else math.inf)
        descent = _Descent(options.optimizer, clip, per_row, inference)
        self._get_kernels = functools.partial(_make_kernels, descent, recurrent, threaded)
        self._subject = subject.replace(params={}, precision=options.precision)
        self._get_model = functools.cache(lambda _: on_device((self._subject, tying)))  # once for each device
        self._size = min(options.batch_size, len(data))
        self.steps_per_call = min(count_steps_per_call(self._size * domain.size), -(-len(data) // self._size))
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
        self.extents = batches.measure_lengths(data, domain) if cut else None
        reuse_scratch()

    def get_rate(self, done: float) -> float:
        """Returns the learning rate when this share of the training is done."""
        return self._rate * self._schedule(done)

    def make_steps(
        self, rates: Sequence[float], x: Rows, rows: Numbers, y: Rows, sample: Sample | None = None
    ) -> TrainBatches:
        """Returns a batch for each rate, from equal shares of `x`, its `rows` in the data, and `y`."""
        inputs = jax.tree.map(
            lambda leaf: leaf.reshape(len(rates), -1, *leaf.shape[1:]), (x, self.data.take_fixed(rows), y)
        )
        stacked = TrainBatch(np.array(rates, np.float32), *inputs, sample=sample)  # type: ignore[misc]
        return TrainBatches(pad_rows(stacked, self.steps_per_call), np.int32(len(rates)))

    def _read_epoch(
        self, examples: Examples, calls: list[tuple[int, np.ndarray]], number: int, rng: np.random.Generator
    ) -> Iterator[TrainBatches]:
        options, graph = self.options, self._subject.graph
        done, total = 0, sum(len(places) for _, places in calls)
        for length, places in calls:
            x = examples.read(self.data, self.domain, flat := places.ravel())
            x = x if self.extents is None else x[:, : length * math.prod(graph.input_shape[1:])]
            y, sample = examples.y[flat], None
            if others := options.sampled_tokens:
                tokens = graph.nodes[-1].shape[1]
                each = [
                    batches.sample_tokens(examples.y[own, :length], tokens, others, rng) for own in places
                ]
                sample, y = _stack([own for own, _ in each]), np.concatenate([own for _, own in each])
            shares = ((number + (done + step + 0.5) / total) / options.epochs for step in range(len(places)))
            yield self.make_steps(list(map(self.get_rate, shares)), x, examples.rows[flat], y, sample)
            done += len(places)

    def make_epochs(self, examples: Examples, seed: int) -> Iterator[tuple[int, Iterator[TrainBatches]]]:
        """Yields for each epoch the number of its batches, and those. They must be read in order."""
        rng = np.random.default_rng(seed)
        groups = {self._subject.graph.input_shape[0]: np.arange(len(examples.rows))}
        if self.extents is not None:
            groups = batches.group_by_length(self.extents[examples.rows], self._size)
        for number in range(self.options.epochs):
            calls = batches.plan_epoch(groups, self._size, rng, self.steps_per_call)
            yield sum(len(places) for _, places in calls), self._read_epoch(examples, calls, number, rng)

    def init(self, params: Params, seed: int) -> TrainState:
        return self._get_kernels(False).init(*on_device((params, np.uint32(seed))))

    def learn(self, state: TrainState, steps: TrainBatches) -> TrainState:
        """Starts a call, which uses the state up. The caller reads the next batches while it runs."""
        subject, tying = self._get_model(state.totals.device)
        if self.extents is not None:
            length = steps.batches.x.shape[-1] // math.prod(subject.graph.input_shape[1:])
            subject = subject.replace(graph=self._sized(length))
        take_steps, steps = self._get_kernels(steps.count.ndim > 0).take_steps, on_device(steps)
        jax.block_until_ready(state.totals)
        return take_steps((subject, tying), state, steps)

    def train(self, starts: Sequence[Start], width: int, stop: Callable[[], bool]) -> list[Params]:
        """Returns the weights of up to `width` trainings under one `vmap`, unless it must `stop` early.

        One with fewer rows idles once it is done.
        """
        epochs = [self.make_epochs(start.examples, start.seed) for start in starts]
        feeds = [itertools.chain.from_iterable(calls for _, calls in each) for each in epochs]
        if width == 1:
            state = self.init(starts[0].params, starts[0].seed)
            for steps in itertools.takewhile(lambda _: not stop(), feeds[0]):
                state = self.learn(state, steps)
            return [jax.device_get(state.params)]
        idle = width - len(starts)
        firsts = [(start.params, np.uint32(start.seed)) for start in (*starts, *[starts[0]] * idle)]
        state = self._get_kernels(True).init(*on_device(_stack(firsts)))
        for now in itertools.takewhile(lambda _: not stop(), itertools.zip_longest(*feeds)):
            spare = next(filter(None, now))._replace(count=np.int32(0))
            state = self.learn(state, _stack([*(steps or spare for steps in now), *[spare] * idle]))
        params = jax.device_get(state.params)
        return [take_rows(params, index) for index in range(len(starts))]


def fit(
    subject: BoundModel,
    domain: Domain,
    data: Dataset,
    y: Rows,
    options: TrainOptions,
    terminal: Terminal,
    *,
    any_length: bool = False,
    tying: WeightTying | None = None,
) -> Params:
    """Returns the weights after training on all rows, and tells each epoch's loss."""
    per_row = max(float((y != NO_TOKEN).sum()) / len(y), 1.0) if subject.decoder else 1.0
    trainer = Trainer(subject, domain, data, options, any_length=any_length, per_row=per_row, tying=tying)
    state, examples = trainer.init(subject.params, options.seed), Examples(np.arange(len(data)), y)
    for epoch, (total, calls) in enumerate(trainer.make_epochs(examples, options.seed), 1):
        done = 0
        with terminal.progress("batches", total) as show:
            for steps in calls:
                state, done = trainer.learn(state, steps), done + int(steps.count)
                show(done, f"epoch {epoch}")
        totals, state = take_totals(state)
        loss, accuracy = totals / total
        if not math.isfinite(loss):
            raise InputError(
                f"the loss is not finite in epoch {epoch}; "
                "lower --learning_rate, or scale the inputs with --divide or --std"
            )
        unit = " per token" if subject.decoder else ""
        right = f", training accuracy {accuracy:.1%}" if subject.meaning.discrete else ""
        terminal.say(f"epoch {epoch}: loss {loss:.4g}{unit}{right}")
    return jax.device_get(state.params)
