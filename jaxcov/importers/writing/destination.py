"""Writes a model's trained weights to a new file. Whatever can be refused is refused before the training."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import PathLike, as_path, check_new
from jaxcov.graph import saving as store
from jaxcov.graph.graph import Graph
from jaxcov.graph.model import Batches, Model
from jaxcov.graph.module import Params
from jaxcov.graph.parity import TOLERANCE
from jaxcov.graph.tying import describe_frozen
from jaxcov.importers.black_box.estimators import is_estimator
from jaxcov.importers.huggingface.files import is_hub_spec
from jaxcov.importers.huggingface.opening import unpack_live
from jaxcov.importers.live import Live, call_factory, is_factory, is_keras, unpack_module
from jaxcov.importers.loading import Opened, Spec, open_model, split_spec
from jaxcov.importers.tokenizers import take_tokens_alone
from jaxcov.importers.writing.modules import open_module_store
from jaxcov.importers.writing.origins import find_origins
from jaxcov.importers.writing.weight_store import Arrays, WeightStore, ending, rename_weights

_FILE_SUFFIXES = (store.SUFFIX, ".onnx", ".pt", ".pth", ".bin")


class _NativeStore(WeightStore):
    kind = "a jaxcov model"

    def __init__(self, model: Model) -> None:
        if not store.can_be_saved(model):
            raise InputError(f"{model.name} has code that a file cannot hold; give the Flax module itself")
        self._model, self.arrays = model, store.named_weights(model)

    def import_with(self, arrays: Arrays) -> tuple[Graph, Any]:
        return self._model.graph, {
            layer: {name: arrays.get(f"{layer}/{name}", old) for name, old in weights.items()}
            for layer, weights in self._model.params.items()
        }

    def write(self, arrays: Arrays, path: Path) -> None:
        store.save_model(self._model.changed(params=self.import_with(arrays)[1]), path)

    def spec(self, path: Path) -> Path:
        return path


def pin_spec(spec: Spec) -> Spec:
    """Returns the spec with its module already made, since a factory may draw new weights each time."""
    name = spec.rpartition(":")[2] if isinstance(spec, str) and is_factory(spec) else None
    made = call_factory(spec) if name else spec
    if isinstance(made, Model | Opened | str | os.PathLike) or is_estimator(made) or unpack_live(made):
        return made
    return replace(unpack_module(made), name=name) if name else unpack_module(made)


def _is_module(spec: Spec) -> bool:
    """Tells whether the weights go back into a PyTorch or Flax module. A live Keras model has no file."""
    return isinstance(spec, Live) and not is_keras(spec.module)


def _open_store(spec: Spec, model: Model) -> WeightStore:
    shape, source = model.graph.source_sizes, model.source
    if _is_module(spec):
        spec = take_tokens_alone(spec, model.given_tokenizer) if model.given_tokenizer else spec
        return open_module_store(spec, model.graph, model.output)
    live = unpack_live(spec)
    if live or (source and is_hub_spec(source.spec) and source.checksum == model.checksum()):
        from jaxcov.importers.huggingface.writing import PretrainedStore

        return PretrainedStore(model, live and live[0])
    if not (source and source.sha256) or source.checksum != model.checksum():
        return _NativeStore(model)
    architecture, path = split_spec(source.spec)
    if path.suffix.lower() == store.SUFFIX:
        return _NativeStore(model)
    if (now := open_model(source.spec).source) and now[:3] != source[:3]:
        raise InputError(f"{path} has changed since it was loaded; load it again")
    if path.suffix.lower() == ".onnx":
        from jaxcov.importers.onnx.writing import OnnxStore

        return OnnxStore(path, shape, model.output, model.given_tokenizer)
    from jaxcov.importers.keras.writing import KerasStore

    return KerasStore(path, architecture, shape, model.output)


class Destination:
    """The file to which a model's trained weights will be written, checked before the training starts.

    `model` was loaded from `spec`, which `pin_spec` returned. Its training must obey `tying`.
    """

    def __init__(self, spec: Spec, model: Model, path: PathLike) -> None:
        self.path, self._model, self._store = as_path(path), model, _open_store(spec, model)
        self.kind, suffixes = self._store.kind, self._store.suffixes
        if not suffixes and ending(self.path) in _FILE_SUFFIXES:
            raise InputError(f"{model.name} is written as {self.kind}, so --out must not name a file")
        if suffixes and ending(self.path) not in suffixes:
            raise InputError(
                f"{model.name} is written as {self.kind}, so --out must end in {suffixes[0]}, "
                f"not {ending(self.path) or repr(self.path.name)}"
            )
        self._store.check_writable()
        self._files = [*self._store.companions(self.path), self.path]
        for file in self._files:
            check_new(file)
        self.origins = find_origins(self._store, model.graph, model.params)
        if not self.origins.movable:
            frozen = describe_frozen(self.origins.list_frozen())
            raise InputError(f"no weight of {model.name} can be written back. {frozen}")
        self.tying = self.origins.tying()
        if not _is_module(spec):  # a module's own weight tying is the one just found
            self.tying = self.tying.combine(model.find_tying())

    def _verify(self, path: Path, params: Params, x: Batches, rounding: float) -> Params:
        trained, written = (
            self._model.changed(params=params),
            open_model(self._store.spec(path), self._model.given_tokenizer),
        )
        if isinstance(written, Opened):
            written = written.choosing(name=trained.output)
        inputs = {each.name: each for each in trained.graph.inputs}
        written = written.sized(inputs or trained.graph.source_shape)
        got, wanted = np.asarray(written.logits(x)), np.asarray(trained.logits(x))
        margin = max(TOLERANCE, 8 * rounding) * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        stored = rename_weights(trained.graph, written.graph, written.params)
        if stored is None or not np.allclose(got, wanted, 0, margin, equal_nan=True):
            raise InputError(
                f"{self.path} was not written, since it would not give the trained model's outputs"
            )
        return stored

    def write(self, params: Params, x: Batches) -> Params:
        """Writes the weights if the file answers `x` as the trained model does. Returns them as stored."""
        arrays = self.origins.arrays(params)
        rounding = max((float(jnp.finfo(self._store.arrays[name].dtype).eps) for name in arrays), default=0)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A folder, since the files are read back under the names by which they refer to each other.
            with tempfile.TemporaryDirectory(".partial", ".", self.path.parent) as folder:
                self._store.write(arrays, trial := Path(folder, self.path.name).absolute())
                written = self._verify(trial, params, x, rounding)
                for file in self._files:
                    check_new(file)
                for file in self._files:
                    trial.with_name(file.name).replace(file)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or error}") from error
        return written
