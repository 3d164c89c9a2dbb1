"""Keeps exported models in the user's cache. An entry holds no weight that the checkpoint's files hold."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from onnx import helper

import jaxcov
from jaxcov.core.caches import make_cache_folder
from jaxcov.core.errors import InputError
from jaxcov.core.files import sha256, writing
from jaxcov.data.tokens.vocabularies import from_fields
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.saving import to_tuples
from jaxcov.importers.huggingface.files import PretrainedFolder, read_weights
from jaxcov.importers.huggingface.translating import ExportedModel
from jaxcov.importers.onnx.file import Program
from jaxcov.importers.torch.naming import Export, LayerCall

_NODES, _RECORD = "(nodes)", "(record)"


def _find_entry(checkpoint: PretrainedFolder) -> Path:
    """Names the entry by all that an export depends on: the files, the libraries and the exporting code."""
    package = Path(jaxcov.__file__).parent
    folders = ("importers/huggingface", "importers/torch", "data/tokens")
    code = [sha256(path) for folder in folders for path in sorted((package / folder).glob("*.py"))]
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "torch")]
    versions.append(str(bool(importlib.util.find_spec("timm"))))  # which names the layers of a backbone
    key = repr((checkpoint.sha256, checkpoint.settings_sha256, jaxcov.__version__, code, versions))
    return make_cache_folder("huggingface") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"


def _locate(constants: dict[str, np.ndarray], stored: dict[str, np.ndarray]) -> dict[str, str]:
    """Finds each constant among the stored arrays by its values, since transformers renames weights."""

    def summarise(array: np.ndarray) -> tuple[Any, ...]:
        return array.shape, zlib.crc32(np.ascontiguousarray(array, np.float32).data)

    names = {summarise(array): name for name, array in stored.items()}
    found = {name: names.get(summarise(x)) for name, x in constants.items() if x.dtype == np.float32}
    return {name: key for name, key in found.items() if key and np.array_equal(constants[name], stored[key])}


def _write(exported: ExportedModel, checkpoint: PretrainedFolder, path: Path) -> None:
    program, calls, escapes, learnt = exported.export
    located = _locate(program.constants, read_weights(checkpoint))
    record = exported._asdict() | {"export": [program.opset, calls, escapes, sorted(learnt), located]}
    graph = helper.make_graph(program.nodes, "export", program.inputs, program.outputs)
    texts = {
        _NODES: graph.SerializeToString(),
        _RECORD: json.dumps(record, default=dataclasses.asdict).encode(),
    }
    tensors = {name: np.asarray(x, order="C") for name, x in program.constants.items() if name not in located}
    tensors |= {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
    with writing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors))


def _read_field(name: str, value: Any) -> Any:
    if name.endswith("vocabulary"):
        return from_fields(value)
    return Preprocessing().override(**value) if name == "preprocessing" else to_tuples(value)


def _read(checkpoint: PretrainedFolder, path: Path) -> ExportedModel:
    constants = safetensors.numpy.load_file(path)
    graph = onnx.GraphProto.FromString(constants.pop(_NODES).tobytes())
    record = json.loads(constants.pop(_RECORD).tobytes())
    opset, calls, escapes, learnt, located = record["export"]
    stored = read_weights(checkpoint)
    constants |= {name: np.asarray(stored[key], np.float32) for name, key in located.items()}
    program = Program(list(graph.node), list(graph.input), list(graph.output), constants, opset, None)
    return ExportedModel(
        Export(program, [LayerCall(*call) for call in to_tuples(calls)], escapes, set(learnt)),
        tuple(record["shape"]),
        tuple(record["open_axes"]),
        {name: _read_field(name, value) for name, value in record["fields"].items()},
        record["outputs"],
    )


def load_export(checkpoint: PretrainedFolder) -> ExportedModel:
    """Returns the export from the cache. One that is missing or damaged is made anew."""
    with contextlib.suppress(OSError, InputError, ValueError, LookupError, safetensors.SafetensorError):
        return _read(checkpoint, _find_entry(checkpoint))
    from jaxcov.importers.huggingface.exporting import export_model
    from jaxcov.importers.huggingface.pretrained import load_pretrained

    exported = export_model(load_pretrained(checkpoint), checkpoint.name)
    with contextlib.suppress(OSError, InputError):
        _write(exported, checkpoint, path := _find_entry(checkpoint))
        return _read(checkpoint, path)  # which lets go of the module's copy of the weights
    return exported
