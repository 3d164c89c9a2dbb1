"""Writes a transformers model with new weights as a folder that `from_pretrained` loads."""

import copy
from pathlib import Path

import torch

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Model
from jaxcov.graph.module import Params
from jaxcov.importers.huggingface.cache import load_export
from jaxcov.importers.huggingface.exporting import WEIGHT_PREFIX, export_model
from jaxcov.importers.huggingface.files import PREFIX, open_checkpoint
from jaxcov.importers.huggingface.pretrained import Pretrained, load_pretrained, quietly
from jaxcov.importers.huggingface.translating import translate
from jaxcov.importers.torch.freezing import find_frozen
from jaxcov.importers.writing.weight_store import Arrays, WeightStore


class PretrainedStore(WeightStore):
    """The parameters of a model in memory or, without one, of the checkpoint that `model` was loaded from."""

    kind = "a folder for from_pretrained"
    suffixes = ()

    def __init__(self, model: Model, live: Pretrained | None) -> None:
        self._shape, self._live = model.graph.source_shape, live
        if live:
            self._exported = export_model(live, model.name)
        else:
            assert model.source
            self._checkpoint = checkpoint = open_checkpoint(model.source.spec)
            if (checkpoint.sha256, checkpoint.settings_sha256) != model.source[1:3]:
                raise InputError(f"{checkpoint.spec} has changed since it was loaded; load it again")
            self._exported = load_export(checkpoint)
        export = self._exported.export
        frozen = {WEIGHT_PREFIX + name for name in find_frozen(live.module)} if live else set()
        self.arrays = {
            name: x for name, x in export.program.constants.items() if name in export.learnt - frozen
        }

    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        export = self._exported.export
        program = export.program._replace(constants={**export.program.constants, **arrays})
        return translate(self._exported._replace(export=export._replace(program=program)), self._shape)

    def write(self, arrays: Arrays, path: Path) -> None:
        module, _, processor, _ = self._live or load_pretrained(self._checkpoint)
        module = copy.deepcopy(module).to("cpu", torch.float32) if self._live else module
        for name, array in arrays.items():
            module.get_parameter(name.removeprefix(WEIGHT_PREFIX)).data = torch.tensor(array)
        with quietly():
            module.save_pretrained(path)
            processor.save_pretrained(path)

    def spec(self, path: Path) -> str:
        return f"{PREFIX}{path}"
