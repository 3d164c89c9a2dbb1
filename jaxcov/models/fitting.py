"""The loop of gradient descent."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from jaxcov.data.dataset import Dataset, Rows
from jaxcov.data.domain import Batch, Domain
from jaxcov.data.tasks import CLASSES, NEXT_TOKEN, NO_TOKEN
from jaxcov.devices.compiling import backend, kernel, on_device
from jaxcov.devices.lanes import reuse_scratch
from jaxcov.errors import InputError, choose
from jaxcov.models import batches
from jaxcov.models.batches import Sample
from jaxcov.models.blueprint import with_input
from jaxcov.models.lowering.rules import lower, pack
from jaxcov.models.module import GraphModule, Params
from jaxcov.models.ops import Dense
from jaxcov.models.subject import Subject
from jaxcov.models.trace import Trace
from jaxcov.options import LIMIT, NAME, POSITIVE, SEED, Options, option, whole
from jaxcov.terminal import Terminal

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
class TrainOptions(Options):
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
    sampled_tokens: int | None = option(
        whole(1),
        None,
        "Speeds up a language model: a step scores its own targets and at least this many other tokens.",
    )
    classes: int | None = option(
        whole(2), None, "Outputs of a zoo classifier. By default the largest label plus 1."
    )
    seed: int = option(SEED, 0, "Decides the initial weights, the order of rows, and dropout.")


def _loss(subject: Subject, trace: Trace, y: Shaped[Array, "b ..."]) -> tuple[Array, Array]:
    """The mean over the rows, and the share of them that is classified correctly."""
    if subject.decoder:
        return subject.decoder.loss(trace, y).mean(), jnp.zeros(())
    if subject.task != CLASSES:
        return jnp.square(trace.output - y).mean(), jnp.zeros(())
    losses = optax.softmax_cross_entropy_with_integer_labels(trace.logits, y)
    return losses.mean(), (trace.logits.argmax(axis=1) == y).mean()


def _narrowed(subject: Subject, sample: Sample) -> Subject:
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
def _step(optimizer: str, clip: float, per_row: float, recurrent: bool) -> Callable[..., Any]:
    """`per_row` is the mean number of targets in a row."""

    def step(
        subject: Subject,
        state: Any,
        rate: float,
        key: PRNGKeyArray,
        x: Batch,
        y: Array,
        sample: Sample | None,
    ) -> tuple[Params, Any, PRNGKeyArray, Float[Array, " 2"]]:
        key, dropout = jax.random.split(key)

        def loss(params: Params) -> tuple[Array, tuple[Array, Params]]:
            own = subject.replace(params=params)
            own = _narrowed(own, sample) if sample else own
            taught = own.decoder and own.decoder.taught(y, own.graph.nodes[-1].shape[0])
            module = GraphModule(lower(own.graph, backend(), len(x)), training=True, taught=taught)
            variables = {"params": pack(module.graph, own.params)}
            trace, changed = module.apply(
                variables, own.preprocess(x), rngs={"dropout": dropout}, mutable="statistics"
            )
            value, accuracy = _loss(own, own.presented(trace), y)
            return value / per_row, (accuracy, changed.get("statistics", {}))

        (value, (accuracy, statistics)), gradient = jax.value_and_grad(loss, has_aux=True)(subject.params)
        if clip < math.inf:
            gradient = optax.clip_by_global_norm(clip).update(gradient, optax.EmptyState())[0]
        updates, state = _OPTIMIZERS[optimizer][0](rate).update(gradient, state, subject.params)
        params = {
            name: {**w, **statistics.get(name, {})}
            for name, w in optax.apply_updates(subject.params, updates).items()
        }
        return params, state, key, jnp.stack([value, accuracy])

    # The options that suit lowered convolutions slow a recurrent layer's gradient by up to a third.
    return jax.jit(step, donate_argnums=1) if recurrent else kernel(step, threaded=False, donate=(1,))


def _check_sampling(subject: Subject) -> None:
    last = subject.graph.nodes[-1]
    if subject.task != NEXT_TOKEN or not isinstance(last.op, Dense) or last.tied:
        raise InputError("--sampled_tokens is for a language model that ends in a dense layer")


def fit(
    subject: Subject,
    domain: Domain,
    data: Dataset,
    y: Rows,
    options: TrainOptions,
    terminal: Terminal,
    *,
    any_length: bool = False,
) -> Params:
    make, usual_rate = choose("--optimizer", options.optimizer, _OPTIMIZERS)
    schedule, recurrent = choose("--schedule", options.schedule, _SCHEDULES), bool(subject.graph.recurrent)
    if options.sampled_tokens:
        _check_sampling(subject)
    rate, size = options.learning_rate or usual_rate, min(options.batch_size, len(data))
    per_row = max(float((y != NO_TOKEN).sum()) / len(y), 1.0) if subject.decoder else 1.0
    step = _step(options.optimizer, options.clip_norm or (1.0 if recurrent else math.inf), per_row, recurrent)
    subject, key, rng = on_device(subject), jax.random.key(options.seed), np.random.default_rng(options.seed)
    full, *rest = subject.graph.input_shape
    groups, sized = {full: np.arange(len(data))}, {full: subject}
    # A mean for each feature is stored for the full length.
    masked = all(getattr(node.op, "masked", False) for node in subject.graph.recurrent.values())
    if any_length and masked and domain.padding is not None and subject.mean.size == subject.std.size == 1:
        groups = batches.buckets(batches.extents(data, domain), size)
        sized = {n: subject.replace(graph=with_input(subject.graph, (n, *rest))) for n in groups}
    params, state = subject.params, jax.jit(make(rate).init)(subject.params)
    reuse_scratch()
    for number in range(options.epochs):
        totals, work = np.zeros(2), batches.epoch(groups, size, rng)
        with terminal.progress("batches", len(work)) as show:
            for done, (length, rows) in enumerate(work):
                x, targets, sample = (
                    domain.view(data.take(rows))[:, : length * math.prod(rest)],
                    y[rows],
                    None,
                )
                if options.sampled_tokens:
                    tokens = subject.graph.nodes[-1].shape[1]
                    sample, targets = batches.sampled(
                        targets[:, :length], tokens, options.sampled_tokens, rng
                    )
                now = rate * schedule((number + (done + 0.5) / len(work)) / options.epochs)
                params, state, key, scores = step(
                    sized[length].replace(params=params), state, now, key, x, targets, sample
                )
                totals += np.asarray(scores) / len(work)
                show(done, f"epoch {number + 1}")
        if not np.isfinite(totals).all():
            raise InputError(
                f"the loss is not finite in epoch {number + 1}; "
                "lower --learning_rate, or scale the inputs with --divide or --std"
            )
        terminal.say(
            f"epoch {number + 1}: loss {totals[0]:.4g}"
            + " per token" * bool(subject.decoder)
            + f", training accuracy {totals[1]:.1%}" * (subject.task == CLASSES)
        )
    return jax.device_get(params)
