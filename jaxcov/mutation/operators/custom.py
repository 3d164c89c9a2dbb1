"""Operators that users write, which change the weights of a trained model."""

import abc
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.plugins import require_shape
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, Random
from jaxcov.mutation.operators.weights import is_kernel

Layers = Mapping[str, Mapping[str, np.ndarray]]  # arrays by layer, then by weight


class Operator(abc.ABC):
    """The base of a model-mutation operator that needs more than one layer's kernel. It runs in NumPy.

    >>> import numpy as np, jaxcov
    >>> class DropBias(jaxcov.Operator):
    ...     def mutate(self, rng, layers, turn):
    ...         biased = [name for name in layers if "bias" in layers[name]]
    ...         name = biased[turn % len(biased)]
    ...         return {name: {"bias": 0 * layers[name]["bias"]}}
    >>> DropBias().mutate(np.random.RandomState(0), {"dense": {"bias": np.ones(2)}}, 0)
    {'dense': {'bias': array([0., 0.])}}
    """

    @property
    def title(self) -> str:
        return (type(self).__doc__ or "").partition("\n")[0].rstrip(".")

    @abc.abstractmethod
    def mutate(self, rng: Random, layers: Layers, turn: int) -> Layers:
        """Returns the arrays in which mutant number `turn` differs from the read-only `layers`.

        It must draw from `rng` alone, since a run stores no weights and makes each mutant again.
        """


@dataclass(frozen=True)
class FunctionOperator(Operator):
    """Gives a function a copy of one kernel, and takes the kernels in turn."""

    function: Callable[..., Any]

    @property
    def title(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0].rstrip(".")

    def mutate(self, rng: Random, layers: Layers, turn: int) -> Layers:
        sites = [(layer, name) for layer in layers for name in layers[layer] if is_kernel(name)]
        if not sites:
            return {}
        layer, name = sites[turn % len(sites)]
        return {layer: {name: self.function(rng, layers[layer][name].copy())}}


def _make_read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def make_maker(name: str, operator: Operator, target: MutationTarget) -> Maker:
    layers = {
        layer: {weight: _make_read_only(target.weight(layer, weight)) for weight in weights}
        for layer, weights in target.graph.weights.items()
        if weights and target.open_to_change(layer)
    }

    def make(key: int, rng: Random) -> Change:
        changed: dict[str, Any] = {}
        arrays = operator.mutate(rng, layers, key)
        if not isinstance(arrays, Mapping) or not all(isinstance(own, Mapping) for own in arrays.values()):
            raise InputError(f"the operator {name} must return arrays by layer and then by weight")
        for layer, weight in sorted((key, each) for key, own in arrays.items() for each in own):
            if (old := layers.get(layer, {}).get(weight)) is None:
                raise InputError(f"the operator {name} changes {layer}/{weight}, which it was not given")
            new = require_shape(
                f"the operator {name}", f"a new {layer}/{weight}", arrays[layer][weight], old.shape
            )
            if ((new := np.asarray(new, old.dtype)) != old).any():
                changed.setdefault(layer, {})[weight] = new
        return Change(f"{name} on {', '.join(changed)}", changed)

    return make
