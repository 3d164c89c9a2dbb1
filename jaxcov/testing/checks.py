"""`check`, which puts a part of any role through the properties of that role."""

import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcov.core import plugins
from jaxcov.core.errors import InputError
from jaxcov.core.plugins import Plugin
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.model import Model
from jaxcov.graph.module import initial_params
from jaxcov.importers.loading import list_specs
from jaxcov.jobs.generate import generate
from jaxcov.jobs.measure import profile as make_profile
from jaxcov.jobs.mutate.job import mutate
from jaxcov.jobs.replay import replay
from jaxcov.planning.inputs import load_inputs
from jaxcov.planning.profiling import bind_criteria, fit_criteria
from jaxcov.plugins.naming import blaming_plugins
from jaxcov.plugins.roles import ROLES, as_plugin, find_role
from jaxcov.testing import criteria
from jaxcov.testing.criteria import require

_ROWS, _EVALUATIONS = 40, 600


def _make_model(seed: int) -> Model:
    """Returns a small classifier of 8×8 images. Those of two seeds mostly agree."""
    net = GraphBuilder((8, 8, 1))
    net.add("flatten", ops.Reshape())
    net.add("hidden", ops.Dense(12), activation="relu")
    net.add("scores", ops.Dense(4), activation="softmax")
    shared, own = (initial_params(graph := net.graph(), each) for each in (0, seed + 1))
    params = jax.tree.map(lambda a, b: np.asarray(3 * a + 0.2 * b), shared, own)
    return Model(graph, params, name=f"trial{seed}")


def _make_images(seed: int, rows: int) -> np.ndarray:
    return (255 * np.random.default_rng(seed).random((rows, 8, 8)) ** 4).astype(np.uint8)


def _check_criterion(plugin: Plugin, models: list[Any], data: Any, settings: dict[str, Any]) -> None:
    training = settings.pop("profile", data)
    inputs = load_inputs(models[:1], data, None, settings, judged=False)
    bound = bind_criteria(plugin, inputs.subjects[0])
    profile = (
        make_profile(models[0], training, plugin.name, **settings) if plugin.part.needs_profile else None
    )
    (trial,) = criteria.make_trials(inputs, fit_criteria(bound, profile)).values()
    for each in criteria.CHECKS:
        each(trial)


def _check_operator(plugin: Plugin, models: list[Any], data: Any, settings: dict[str, Any]) -> None:
    keywords: dict[str, Any] = {"operators": plugin, "mutants": 4, "max_error": 1} | settings
    first, second = (mutate(models[0], data, **keywords).mutants for _ in range(2))
    require(len(first["checksum"]), "it makes no mutant that differs from the model")
    same = np.array_equal(first["checksum"], second["checksum"])
    require(same, "the same seed gives other mutants; draw from the generator that it is given")


def _check_search(plugin: Plugin, models: list[Any], data: Any, settings: dict[str, Any]) -> None:
    """Runs a short search twice, the second time compiled anew and under the device loop."""
    usual = "deepxplore" if plugin.role == plugins.CONSTRAINT else "deephunter"
    keywords: dict[str, Any] = {"method": usual, "evaluations": _EVALUATIONS, "batch_size": 20, "shards": 2}
    keywords |= {ROLES[plugin.role].keywords[0]: plugin} | settings
    with tempfile.TemporaryDirectory() as folder:
        first = generate(models=models, data=data, out=f"{folder}/run", loop="host", **keywords)
        second = generate(models=models, data=data, loop="device", **keywords)
        summary = first.summary
        require(summary["already_failing"] < summary["seeds"], "every seed fails before it is changed")
        require(summary["evaluations"] > 0, "no changed input was judged")
        same = np.array_equal(first.findings.get("x", ()), second.findings.get("x", ()))
        require(same, "the same seed gives other findings; draw from the key that it is given")
        require(replay(first, models=models).ok, "a finding does not replay")


_CHECKS: dict[str, Callable[..., None]] = {
    plugins.CRITERION: _check_criterion,
    plugins.OPERATOR: _check_operator,
}


def check(part: Any, model: Any = None, data: Any = None, **settings: Any) -> None:
    """Checks that a plug-in has the properties that jaxcov relies on.

    A criterion must ignore rows that do not count, treat a batch as a loop over its rows, not depend on their
    order unless it says so, and compile for a GPU and a TPU. An operator must make the same mutants again. A
    part of a search must give the same findings under both loops, and those must replay.

    Args:
        part: A decorated function, or a subclass of a base class or its instance.
        model: One model, or a list. By default a small classifier of 8×8 images, or two for a constraint.
        data: A few dozen rows for it.
        **settings: Further keywords for the job, such as `profile` or `method`.

    Raises:
        AssertionError: A property does not hold.
        InputError: The part cannot be compiled, or returns the wrong shape.

    >>> import jaxcov, jaxcov.testing
    >>> jaxcov.testing.check(jaxcov.as_criterion(lambda values: values > 0.5, name="bright"))
    """
    if not (role := find_role(part)):
        raise InputError(f"check takes a decorated function or a subclass of a base class, got {part!r}")
    if role == plugins.LAYER:
        raise InputError("a layer is checked against Keras itself; give the Keras model to jaxcov.load_model")
    if (model is None) != (data is None):
        raise InputError("check takes a model and its data together, or neither")
    plugin = plugins.activate(as_plugin(role, part))
    if model is None:
        model = [_make_model(seed) for seed in range(2 if role == plugins.CONSTRAINT else 1)]
        data = _make_images(0, _ROWS)
        if role == plugins.CRITERION:
            settings = {"profile": _make_images(1, 2 * _ROWS)} | settings
    try:
        with blaming_plugins():
            _CHECKS.get(role, _check_search)(plugin, list(list_specs(model)), data, settings)
    except AssertionError as error:
        raise AssertionError(f"{plugin}: {error}") from None
