"""The decorators that make a plug-in of one function. Each may be used bare, or with keywords."""

import functools
from collections.abc import Callable
from typing import Any

from jaxcov.core import plugins
from jaxcov.core.errors import InputError
from jaxcov.plugins.roles import wrap_function

Function = Callable[..., Any]


def _decorate(role: str, function: Function | None, name: str | None, **options: Any) -> Any:
    if function is None:
        return functools.partial(_decorate, role, name=name, **options)
    if isinstance(function, type) or not callable(function):
        raise InputError(f"as_{role} takes a function, got {function!r}; a subclass needs no decorator")
    plugins.register(plugin := wrap_function(role, function, name, **options))
    return plugin


def as_criterion(function: Function | None = None, *, name: str | None = None, scaled: bool = False) -> Any:
    """Makes a coverage criterion of a compiled function from neuron values to the conditions that they meet.

    Args:
        function: Takes values (inputs, neurons), and returns flags (inputs, conditions) or (inputs, neurons,
            k). Parameters named `low`, `high`, `mean` or `std` get each neuron's statistic in training, as
            (1, neurons). Keywords with defaults are settings, as in `bright:t=0.7`.
        name: By default the function's.
        scaled: Whether each layer is first scaled to [0, 1], as for `nc`.

    Returns:
        The plug-in, which goes wherever a criterion's name does.

    >>> import jaxcov
    >>> @jaxcov.as_criterion
    ... def bright(values, t=0.5):
    ...     return values > t
    >>> bright
    the criterion bright
    """
    return _decorate(plugins.CRITERION, function, name, scaled=scaled)


def as_mutation(
    function: Function | None = None, *, name: str | None = None, repeatable: bool = False
) -> Any:
    """Makes a mutation of a compiled function that changes one input and keeps its right answer.

    Args:
        function: Takes a key of `jax.random` and one input in the data's shape and units, and returns
            another. jaxcov snaps that to the domain.
        name: By default the function's.
        repeatable: Whether it is applied again and again, within the fuzzer's bound on small changes.
            Otherwise a finding has it once, and no bound applies.

    Returns:
        The plug-in, for `mutations=`.

    >>> import jax, jax.numpy as jnp, jaxcov
    >>> @jaxcov.as_mutation
    ... def roll(key, x):
    ...     return jnp.roll(x, jax.random.randint(key, (), -4, 5), axis=1)
    >>> roll(jax.random.key(0), jnp.zeros((8, 8))).shape
    (8, 8)
    """
    return _decorate(plugins.MUTATION, function, name, repeatable=repeatable)


def as_oracle(function: Function | None = None, *, name: str | None = None) -> Any:
    """Makes an oracle of a compiled function that tells whether one changed input fails.

    Args:
        function: Takes the model's output for a seed and that for an input made from it, and returns a flag.
        name: By default the function's.

    Returns:
        The plug-in, for `oracle=`.

    >>> import jax.numpy as jnp, jaxcov
    >>> @jaxcov.as_oracle
    ... def drifts(seed_output, output):
    ...     return jnp.abs(output - seed_output).max() > 0.2
    >>> bool(drifts(jnp.array([0.9, 0.1]), jnp.array([0.6, 0.4])))
    True
    """
    return _decorate(plugins.ORACLE, function, name)


def as_constraint(function: Function | None = None, *, name: str | None = None) -> Any:
    """Makes a constraint for DeepXplore of a compiled function that turns a gradient into a step's direction.

    Args:
        function: Takes one input's normalised gradient in the data's shape, after a key of `jax.random` if
            it has two parameters, and returns an array of that shape.
        name: By default the function's.

    Returns:
        The plug-in, for `constraint=`.

    >>> import jax.numpy as jnp, jaxcov
    >>> @jaxcov.as_constraint
    ... def top_rows(gradient):
    ...     return gradient.at[2:].set(0)
    >>> float(top_rows(jnp.ones((8, 8))).sum())
    16.0
    """
    return _decorate(plugins.CONSTRAINT, function, name)


def as_scheduler(function: Function | None = None, *, name: str | None = None) -> Any:
    """Makes a fuzzer's scheduler of a compiled function that weighs entries of the corpus.

    Args:
        function: Takes, for a sample of the entries, how often each was picked and how many were queued
            after it. It returns their weights, in proportion to which the parents are drawn.
        name: By default the function's.

    Returns:
        The plug-in, for `scheduler=`.

    >>> import jaxcov
    >>> @jaxcov.as_scheduler
    ... def rare(picks, age):
    ...     return 1 / (1 + picks)
    >>> rare(3, 0)
    0.25
    """
    return _decorate(plugins.SCHEDULER, function, name)


def as_operator(function: Function | None = None, *, name: str | None = None) -> Any:
    """Makes a model-mutation operator of a NumPy function that damages one kernel. The layers take turns.

    Args:
        function: Takes a `numpy.random.RandomState` and a copy of a kernel (..., in, out), and returns a
            new kernel. It must draw from that generator alone.
        name: By default the function's.

    Returns:
        The plug-in, for `operators=`.

    >>> import numpy as np, jaxcov
    >>> @jaxcov.as_operator
    ... def prune(rng, kernel):
    ...     return kernel * (rng.rand(*kernel.shape) > 0.1)
    >>> prune(np.random.RandomState(0), np.ones((2, 2))).shape
    (2, 2)
    """
    return _decorate(plugins.OPERATOR, function, name)


def as_task(function: Function | None = None, *, name: str | None = None, like: str = "regression") -> Any:
    """Makes a task of a compiled function that gives the margin by which one input fails.

    Searches ascend the margin, and an input fails, or kills a mutant, once that is above 0.

    Args:
        function: Takes one output and the seed's, and returns a number. In a task that is like "classes"
            it takes one input's logits and its right class.
        name: By default the function's.
        like: "regression" or "classes", which says how labels are read and answers are shown.

    Returns:
        The plug-in, for `task=`.

    >>> import jax.numpy as jnp, jaxcov
    >>> @jaxcov.as_task(like="classes")
    ... def top3(logits, label):
    ...     return jnp.sort(logits.at[label].set(-jnp.inf))[-3] - logits[label]
    >>> float(top3(jnp.array([0.0, 1.0, 2.0, 3.0]), 0))
    1.0
    """
    return _decorate(plugins.TASK, function, name, like=like)


def as_method(function: Function | None = None, *, name: str | None = None, base: str = "deephunter") -> Any:
    """Makes a method of a function that chooses parts and settings for another method.

    Args:
        function: Returns a dictionary of `generate`'s keywords, which the caller's override. Its own
            keywords, each with a default, become the method's flags.
        name: By default the function's.
        base: The method whose engine it uses.

    Returns:
        The plug-in, which `generate` takes as its method.

    >>> import jaxcov
    >>> @jaxcov.as_method(base="deephunter")
    ... def sections(k=100):
    ...     return {"criterion": f"kmnc:k={k}", "scheduler": "uniform"}
    >>> sections(k=10)["criterion"]
    'kmnc:k=10'
    """
    return _decorate(plugins.METHOD, function, name, base=base)


def as_layer(
    function: Function | None = None, *, name: str | None = None, keeps_mask: bool | None = None
) -> Any:
    """Supplies the code of a Keras `Lambda`, or of a layer or an activation that jaxcov would refuse.

    Args:
        function: Takes a batch of each of the layer's inputs, and returns a batch. A parameter named
            `weights` gets the layer's arrays, `mask` its mask, and any other the setting of that name.
        name: That of the layer, of its class or of the activation. By default the function's.
        keeps_mask: Whether the layer hands its input's mask on. It is needed only if there is one.

    Returns:
        The plug-in, which serves every Keras model that is loaded after it.

    >>> import jax.numpy as jnp, jaxcov
    >>> @jaxcov.as_layer(name="LayerScale")
    ... def scale(x, weights):
    ...     return x * weights[0]
    >>> scale
    the layer layerscale
    """
    return _decorate(plugins.LAYER, function, name, keeps_mask=keeps_mask)
