"""Opens `hf:NAME_OR_FOLDER`, or a model or pipeline in memory, as a `Model`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jaxcov.core.inputs import is_instance
from jaxcov.graph.model import Model, Source
from jaxcov.importers.huggingface.files import PretrainedFolder, is_hub_spec, open_checkpoint, require_extra

if TYPE_CHECKING:
    from jaxcov.importers.huggingface.pretrained import Pretrained

_MODEL = ("transformers.modeling_utils", "PreTrainedModel")
_WHOLES = (
    _MODEL,
    ("transformers.pipelines.base", "Pipeline"),
    ("sentence_transformers", "SentenceTransformer"),
    ("sentence_transformers", "CrossEncoder"),
)
_PROCESSORS = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.image_processing_utils", "BaseImageProcessor"),
    ("transformers.processing_utils", "ProcessorMixin"),
)


def _load(checkpoint: PretrainedFolder) -> Model:
    from jaxcov.importers.huggingface.cache import load_export
    from jaxcov.importers.huggingface.translating import make_model

    model = make_model(load_export(checkpoint), checkpoint.name)
    source = Source(checkpoint.spec, checkpoint.sha256, checkpoint.settings_sha256, model.checksum())
    return model.changed(source=source)


def _is_any(value: object, classes: Iterable[tuple[str, str]]) -> bool:
    return any(is_instance(value, package, name) for package, name in classes)


def is_live_spec(spec: Any) -> bool:
    """Tells whether this is a model or a pipeline in memory, or a pair of a model and its processor."""
    parts = spec if isinstance(spec, tuple) else (spec,)
    if len(parts) == 2:
        return is_instance(parts[0], *_MODEL) and _is_any(parts[1], _PROCESSORS)
    return len(parts) == 1 and _is_any(parts[0], _WHOLES)


def unpack_live(spec: Any) -> "tuple[Pretrained, PretrainedFolder | None] | None":
    """Returns what `unpack_pretrained` does, and imports transformers only if the spec is of that library."""
    if not is_live_spec(spec):
        return None
    require_extra()
    from jaxcov.importers.huggingface.live import unpack_pretrained

    return unpack_pretrained(*(spec if isinstance(spec, tuple) else (spec,)))


def open_pretrained(spec: Any) -> Model | None:
    """Returns the model, or None if the spec is for another importer."""
    if is_hub_spec(spec):
        return _load(open_checkpoint(spec))
    if (unpacked := unpack_live(spec)) is None:
        return None
    from jaxcov.importers.huggingface.exporting import export_model
    from jaxcov.importers.huggingface.live import is_unchanged
    from jaxcov.importers.huggingface.translating import make_model

    pretrained, origin = unpacked
    if origin and is_unchanged(pretrained, origin):
        return _load(origin)
    name = type(pretrained.module).__name__
    return make_model(export_model(pretrained, name), name)
