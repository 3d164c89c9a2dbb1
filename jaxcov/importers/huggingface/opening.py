"""Opens `hf:NAME_OR_FOLDER`, or a model or pipeline in memory, as a `Model`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxcov.core.inputs import is_instance
from jaxcov.graph.model import Model, Source
from jaxcov.importers.huggingface.files import Checkpoint, is_hub_spec, open_checkpoint, require_extra

_MODEL = ("transformers.modeling_utils", "PreTrainedModel")
_WHOLES = dict([_MODEL]) | {
    "transformers.pipelines.base": "Pipeline",
    "sentence_transformers": "SentenceTransformer",
}
_PROCESSORS = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.image_processing_utils": "BaseImageProcessor",
    "transformers.processing_utils": "ProcessorMixin",
}


def _load(checkpoint: Checkpoint) -> Model:
    from jaxcov.importers.huggingface.cache import load_export
    from jaxcov.importers.huggingface.translating import make_model

    model = make_model(load_export(checkpoint), checkpoint.name)
    source = Source(checkpoint.spec, checkpoint.sha256, checkpoint.settings_sha256, model.checksum())
    return model.changed(source=source)


def _is_any(value: object, classes: Mapping[str, str]) -> bool:
    return any(is_instance(value, package, name) for package, name in classes.items())


def _is_live(parts: Sequence[Any]) -> bool:
    """Tells whether this is a model or pipeline, perhaps with its processor."""
    if len(parts) == 2:
        return is_instance(parts[0], *_MODEL) and _is_any(parts[1], _PROCESSORS)
    return len(parts) == 1 and _is_any(parts[0], _WHOLES)


def open_pretrained(spec: Any) -> Model | None:
    """Returns the model, or None if the spec is for another importer."""
    if is_hub_spec(spec):
        return _load(open_checkpoint(spec))
    if not _is_live(parts := spec if isinstance(spec, tuple) else (spec,)):
        return None
    require_extra()
    from jaxcov.importers.huggingface.exporting import export_model
    from jaxcov.importers.huggingface.live import is_unchanged, unpack_pretrained
    from jaxcov.importers.huggingface.translating import make_model

    if (unpacked := unpack_pretrained(*parts)) is None:
        return None
    pretrained, origin = unpacked
    if origin and is_unchanged(pretrained, origin):
        return _load(origin)
    name = type(pretrained.module).__name__
    return make_model(export_model(pretrained, name), name)
