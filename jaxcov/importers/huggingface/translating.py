"""Turns an exported transformers model into a `Model`. It imports neither PyTorch nor transformers."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.tokens.vocabulary import Vocabulary
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.model_builder import ModelBuilder
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Mask, Shape
from jaxcov.importers.onnx.interface import Interface, Modules
from jaxcov.importers.onnx.translation import Translation
from jaxcov.importers.onnx.views import Draft, View
from jaxcov.importers.torch.naming import Export, Namer


class ExportedModel(NamedTuple):
    """A model as ONNX operations with open sizes, and what its other files say about it."""

    export: Export
    shape: Shape  # of an input, until there is data
    open_axes: tuple[int, ...]  # counting the batch
    fields: dict[str, Any]  # of its `Model`, such as the task and the vocabulary
    outputs: list[float]  # some that it gives for the probes

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self.fields.get("vocabulary")


class _TextInterface(Interface):
    """Marks the tokenizer's padding, even for a model that reads no attention mask."""

    padding = 0.0

    def _padding(self, translation: Translation) -> float:
        return self.padding

    def _derive(self, translation: Translation, tokens: View) -> Draft | None:
        return super()._derive(translation, tokens) or translation.net.add(
            Mask(self.padding), translation.net.input
        )


def translate(exported: ExportedModel, shape: Shape) -> tuple[Graph, Params]:
    """Returns the graph for inputs of this shape, with the modules' names on its layers."""
    export, padding = exported.export, exported.vocabulary and exported.vocabulary.padding
    interface = (Interface if padding is None else _TextInterface)(export.program, 0)
    vars(interface).update(padding=float(padding or 0))
    namer = Namer(export, {})
    return interface.build(shape, Modules(export.learnt, namer.tensors, namer, None, namer.done))


def make_model(exported: ExportedModel, name: str) -> Model:
    """Returns the model, which is translated again for data of another size."""

    @functools.lru_cache(maxsize=4)
    def build(shape: Shape) -> tuple[Graph, Params]:
        try:
            graph, params = translate(exported, shape)
        except InputError as error:
            raise type(error)(f"{name} cannot take inputs of shape {shape}: {error}") from None
        for layer, weights in params.items():  # all sizes share one copy of each weight
            for key, weight in weights.items():
                old = first.setdefault((layer, key), weight)
                weights[key] = old if np.array_equal(old, weight) else weight  # type: ignore[index]
        return graph, params

    first: dict[tuple[str, str], Any] = {}
    model = Model(*build(exported.shape), name=name, **exported.fields)
    model = model.changed(processor_scaling=exported.fields.get("preprocessing"))
    stated = tuple(None if axis in exported.open_axes else n for axis, n in enumerate(exported.shape, 1))
    return model.changed(builder=ModelBuilder(stated, build)) if exported.open_axes else model
