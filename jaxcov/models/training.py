"""Trains a zoo architecture from scratch, or a loaded model further, with optax."""

import dataclasses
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
from numpy.typing import ArrayLike

from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.domain import IMAGE, Batch, Domain
from jaxcov.data.inference import DomainOptions
from jaxcov.data.labels import class_labels, target_values
from jaxcov.data.loading import Data, load_data
from jaxcov.data.tasks import CLASSES, REGRESSION
from jaxcov.devices.compiling import backend, kernel, on_device
from jaxcov.devices.lanes import reuse_scratch
from jaxcov.errors import InputError, choose
from jaxcov.files import PathLike, as_path
from jaxcov.models.loading import zoo_architecture
from jaxcov.models.lowering.rules import lower, pack
from jaxcov.models.model import Model
from jaxcov.models.module import GraphModule, Params, initial_params
from jaxcov.models.pairing import in_model_columns, load_paired
from jaxcov.models.preprocessing import split_preprocessing
from jaxcov.models.store import can_be_saved, check_destination, save_model
from jaxcov.models.subject import (
    Subject,
    bind,
    shared_domain,
)
from jaxcov.models.task import TaskOptions
from jaxcov.models.zoo import Architecture
from jaxcov.options import NAME, POSITIVE, SEED, Options, option, refuse_unknown, whole
from jaxcov.terminal import Terminal

# Each with its default learning rate. DeepXplore's models were trained with Keras's Adadelta.
_OPTIMIZERS: dict[str, tuple[Callable[[Any], optax.GradientTransformation], float]] = {
    "adam": (optax.adam, 1e-3),
    "adadelta": (functools.partial(optax.adadelta, rho=0.95, eps=1e-8), 1.0),
    "sgd": (functools.partial(optax.sgd, momentum=0.9), 1e-2),
}


@dataclass(frozen=True)
class TrainOptions(Options):
    epochs: int = option(whole(1), 10, "Passes over the data.")
    batch_size: int = option(whole(1), 64, "Rows in one step.")
    optimizer: str = option(NAME, "adam", f"One of {', '.join(_OPTIMIZERS)}.")
    learning_rate: float | None = option(
        POSITIVE, None, "By default 0.001 for adam, 1 for adadelta, 0.01 for sgd."
    )
    classes: int | None = option(
        whole(2), None, "Outputs of a zoo classifier. By default the largest label plus 1."
    )
    seed: int = option(SEED, 0, "Decides the initial weights, the order of rows, and dropout.")


GROUPS = (DataOptions, DomainOptions, TaskOptions, TrainOptions)


@functools.cache
def _step(optimizer: str) -> Callable[..., Any]:
    def step(
        subject: Subject, state: Any, rate: float, key: PRNGKeyArray, x: Batch, y: Shaped[Array, "b ..."]
    ) -> tuple[Subject, Any, PRNGKeyArray, Float[Array, " 2"]]:
        module, (key, dropout) = (
            GraphModule(lower(subject.graph, backend(), len(x)), training=True),
            jax.random.split(key),
        )

        def loss(params: Params) -> tuple[Array, tuple[Array, Params]]:
            variables = {"params": pack(module.graph, params)}
            trace, changed = module.apply(
                variables, subject.preprocess(x), rngs={"dropout": dropout}, mutable="statistics"
            )
            trace, statistics = subject.presented(trace), changed.get("statistics", {})
            if subject.task != CLASSES:
                return jnp.square(trace.output - y).mean(), (jnp.zeros(()), statistics)
            accuracy = (trace.logits.argmax(axis=1) == y).mean()
            return optax.softmax_cross_entropy_with_integer_labels(trace.logits, y).mean(), (
                accuracy,
                statistics,
            )

        (value, (accuracy, statistics)), gradient = jax.value_and_grad(loss, has_aux=True)(subject.params)
        updates, state = _OPTIMIZERS[optimizer][0](rate).update(gradient, state, subject.params)
        params = {
            name: {**w, **statistics.get(name, {})}
            for name, w in optax.apply_updates(subject.params, updates).items()
        }
        return subject.replace(params=params), state, key, jnp.stack([value, accuracy])

    return kernel(step, threaded=False, donate=(1,))


def _sized(name: str, architecture: Architecture, data: Dataset, options: TrainOptions) -> Model:
    """A zoo architecture with fresh weights, for this data's shape and labels."""
    if len(architecture.input_shape) == 1:
        shape: tuple[int, ...] = (math.prod(data.shape),)
    elif len(data.shape) in (2, 3):
        first, *rest = (*data.shape, 1)[:3]
        shape = (*rest, first) if first <= 4 < rest[1] else (first, *rest)
    else:
        raise InputError(f"{name} takes images, but the inputs have shape {data.shape}")
    if architecture.outputs == 1:
        outputs = target_values(data).shape[1]
    else:
        outputs = options.classes or max(len(data.classes or ()) or int(class_labels(data).max()) + 1, 2)
    graph = architecture.graph(shape, outputs)
    return Model(graph, initial_params(graph, options.seed), name=name)


def _fit(
    subject: Subject, domain: Domain, data: Dataset, options: TrainOptions, terminal: Terminal
) -> Params:
    make, usual_rate = choose("--optimizer", options.optimizer, _OPTIMIZERS)
    y = (
        class_labels(data, subject.classes)
        if subject.task == CLASSES
        else target_values(data, subject.graph.outputs)
    )
    rate, size = options.learning_rate or usual_rate, min(options.batch_size, len(data))
    subject, key, order = (
        on_device(subject),
        jax.random.key(options.seed),
        np.random.default_rng(options.seed),
    )
    state, batches = jax.jit(make(rate).init)(subject.params), -(-len(data) // size)
    reuse_scratch()
    for epoch in range(1, options.epochs + 1):
        totals = np.zeros(2)
        with terminal.progress("batches", batches) as show:
            # The last batch is filled from the start of the order, so that one shape is compiled.
            for done, rows in enumerate(np.resize(order.permutation(len(data)), (batches, size))):
                subject, state, key, scores = _step(options.optimizer)(
                    subject, state, rate, key, domain.view(data.take(rows)), y[rows]
                )
                totals += np.asarray(scores) / batches
                show(done, f"epoch {epoch}")
        if not np.isfinite(totals).all():
            raise InputError(
                f"the loss is not finite in epoch {epoch}; "
                "lower --learning_rate, or scale the inputs with --divide or --std"
            )
        terminal.say(
            f"epoch {epoch}: loss {totals[0]:.4g}"
            + f", training accuracy {totals[1]:.1%}" * (subject.task == CLASSES)
        )
    return jax.device_get(subject.params)


def train(
    model: Model | PathLike,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    out: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Model:
    """Returns the trained model and, with `out`, saves it as a new `.safetensors` file.

    A zoo name is sized to the data and starts from fresh weights. Classes are fitted by cross-entropy and
    regression by squared error. Each flag of `jaxcov train` is a keyword here.
    """
    preprocessing, settings = split_preprocessing(settings)
    refuse_unknown(settings, *GROUPS)
    options, legal, terminal = (
        TrainOptions.among(settings),
        DomainOptions.among(settings),
        Terminal(not verbose),
    )
    if out is not None:
        check_destination(as_path(out))
    if architecture := zoo_architecture(model):
        rows = load_data(data, labels, training=True, **DataOptions.among(settings).given())
        if TaskOptions.among(settings).task == REGRESSION and architecture.outputs > 1:
            raise InputError(f"{model} ends in softmax, so it cannot be trained with --task=regression")
        rows = in_model_columns(rows, [], legal)
        start = _sized(str(model).lower(), architecture, rows, options).with_preprocessing(**preprocessing)
    else:
        (start,), rows = load_paired([model], data, labels, preprocessing, settings, training=True)
        if not can_be_saved(start):
            raise InputError(f"{start.name} has code that jaxcov can run but not train; train it with Flax")
    inferred = shared_domain(rows, start.graph, start.preprocessing, legal)
    task = TaskOptions.among(settings).resolve(start, rows)
    terminal.say(f"Training {start.name} for {task} on {len(rows):,} rows: {inferred.description}")
    if rows.options.y_key:
        terminal.say(f"Labels: {rows.options.y_key}")
    subject = bind(start, inferred.domain, task)
    params = _fit(subject, inferred.domain, rows, options, terminal)
    trained = dataclasses.replace(start, params=params, features=rows.features or start.features, task=task)
    if inferred.domain.kind == IMAGE:
        trained = dataclasses.replace(trained, span=inferred.domain.span / subject.divide)
    else:
        trained = trained.with_preprocessing(divide=subject.divide)
    if out is not None:
        save_model(trained, out)
        terminal.say(f"Saved in {out}")
    return trained
