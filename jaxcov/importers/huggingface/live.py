"""Takes apart a transformers model or pipeline, or a SentenceTransformer, that is in memory."""

import contextlib
import types
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_instance
from jaxcov.importers.huggingface.cache import load_export
from jaxcov.importers.huggingface.exporting import WEIGHT_PREFIX, prepared, sample_outputs
from jaxcov.importers.huggingface.files import PREFIX, PretrainedFolder, open_checkpoint
from jaxcov.importers.huggingface.pooling import make_pooling, read_pooling
from jaxcov.importers.huggingface.pretrained import (
    SENTENCES,
    Pretrained,
    explain_no_task,
    find_head,
    load_processor,
    quietly,
)
from jaxcov.importers.torch.probing import agree


def _unpack_sentences(model: Any) -> Pretrained:
    kinds = [type(module).__name__ for module in model]
    names = ("default_prompt_name", "do_lower_case", "truncate_dim", "max_seq_length")
    settings = {name: getattr(model, name, getattr(model[0], name, None)) for name in names}
    try:
        pooling = make_pooling(kinds, model[1].get_config_dict() if "Pooling" in kinds[1:2] else {}, settings)
    except InputError as error:
        raise InputError(f"{SENTENCES}: {error}") from None
    return Pretrained(model[0].auto_model, SENTENCES, model.tokenizer, pooling)


def _take_processor(pipeline: Any) -> Any:
    """Returns the processor of a pipeline or a CrossEncoder."""
    if (takes := pipeline.model.main_input_name) == "input_values":
        return types.SimpleNamespace(
            feature_extractor=pipeline.feature_extractor, tokenizer=pipeline.tokenizer
        )
    return pipeline.image_processor if takes == "pixel_values" else pipeline.tokenizer


def _find_origin(module: Any) -> PretrainedFolder | None:
    """Returns the files that a model was loaded from, if they are still at hand."""
    if not (name := module.config.name_or_path):
        return None
    commit = None if Path(name).exists() else getattr(module.config, "_commit_hash", None)
    with contextlib.suppress(InputError):
        if commit:  # of which transformers has fetched only some files
            return open_checkpoint(f"{PREFIX}{name}@{commit}")
        return open_checkpoint(f"{PREFIX}{name}", offline=True)  # it may name a folder that is gone
    return None


def unpack_pretrained(
    module: Any, processor: Any = None
) -> tuple[Pretrained, PretrainedFolder | None] | None:
    """Returns a model with its processor, and the files that it came from.

    Returns None for a lone model whose task or processor is unknown, which is then a plain PyTorch module.
    """
    if is_instance(module, "sentence_transformers", SENTENCES):
        return (pretrained := _unpack_sentences(module)), _find_origin(pretrained.module)
    if not isinstance(module, transformers.PreTrainedModel):
        module, processor = module.model, _take_processor(module)
    origin = _find_origin(module)
    head = next(filter(None, (find_head(kind.__name__) for kind in type(module).__mro__)), None)
    pooling = read_pooling(origin.folder) if origin and not head and module.base_model is module else None
    head = SENTENCES if pooling else head
    if processor is not None and not head:
        raise InputError(explain_no_task(type(module).__name__))
    if processor is None and head and module.config.name_or_path:
        source = origin.folder if origin else module.config.name_or_path
        with contextlib.suppress(OSError, ValueError), quietly():
            processor = load_processor(head, source, local_files_only=True)
    return (Pretrained(module, head, processor, pooling), origin) if head and processor is not None else None


def is_unchanged(pretrained: Pretrained, origin: PretrainedFolder) -> bool:
    """Tells whether a model still has the weights, the processor and the outputs that its files give."""
    try:
        exported = load_export(origin)
    except InputError:
        return False
    stored = exported.export.program.constants
    with prepared(pretrained, origin.name) as head:
        own = {WEIGHT_PREFIX + name: weight for name, weight in head.named_parameters(remove_duplicate=False)}
        return (
            head.fields == exported.fields
            and own.keys() == exported.export.learnt
            and all(np.array_equal(own[name].detach(), stored[name]) for name in own.keys() & stored.keys())
            and agree(np.array(sample_outputs(head.probe()[1])), np.array(exported.outputs))
        )
