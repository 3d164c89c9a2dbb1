"""Exports a transformers model with open sizes, and checks the translation against the model itself."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jaxcov.core.errors import InputError
from jaxcov.graph.parity import run_graph
from jaxcov.importers.huggingface.files import first_line
from jaxcov.importers.huggingface.heads import Head, make_head
from jaxcov.importers.huggingface.pretrained import Pretrained, quietly
from jaxcov.importers.huggingface.translating import ExportedModel, translate
from jaxcov.importers.torch.freezing import copy_layers
from jaxcov.importers.torch.isolation import evaluating
from jaxcov.importers.torch.probing import agree
from jaxcov.importers.torch.tracing import export

WEIGHT_PREFIX = "m."  # before the name of a parameter, in an export
_SAMPLED = 64


@contextlib.contextmanager
def _attending_eagerly(module: Any) -> Iterator[None]:
    """Spells attention out, and then restores the configurations, which a copy of a model shares with it."""
    with contextlib.ExitStack() as undo:
        for config in filter(None, (getattr(each, "config", None) for each in module.modules())):
            undo.callback(vars(config).update, dict(vars(config)))
        module.set_attn_implementation("eager")
        yield


@contextlib.contextmanager
def prepared(pretrained: Pretrained, name: str) -> Iterator[Head]:
    """Yields the model's head, ready to run. The model is left as it was, and any error names it."""
    try:
        with quietly(), evaluating(copy_layers(pretrained.module)) as module, _attending_eagerly(module):
            yield make_head(pretrained._replace(module=module))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:  # a model, its processor and the exporter fail in many ways
        raise InputError(f"{name} cannot be exported: {type(error).__name__}: {first_line(error)}") from error


def sample_outputs(outputs: Sequence[torch.Tensor]) -> list[float]:
    """Returns a few numbers of each output, by which a model in memory is known to compute the same."""
    return [value for output in outputs for value in output.flatten()[-_SAMPLED:].tolist()]


def export_model(pretrained: Pretrained, name: str) -> ExportedModel:
    with prepared(pretrained, name) as head:
        x, expected = head.probe()
        traced = export(head, head.make_example(), None, dynamo=False, open_axes=head.open_axes)
        exported = ExportedModel(traced, head.shape, head.open_axes, head.fields, sample_outputs(expected))
        # The probes have another size than the trace, which shows any size that the model's code has frozen.
        for got, wanted in zip(run_graph(*translate(exported, head.shape), x), expected, strict=True):
            if not agree(got[: wanted.numel()], wanted.numpy()):
                raise InputError("the outputs of its translation differ from those of its pipeline")
    return exported
