"""Loads a checkpoint with transformers, which is never allowed to run code that comes with the files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from jaxcov.core.errors import InputError
from jaxcov.importers.huggingface.backbones import avoid_timm
from jaxcov.importers.huggingface.files import PretrainedFolder, first_line, read_json
from jaxcov.importers.huggingface.pooling import Pooling, read_pooling

SENTENCES, IMAGE_FEATURES = "SentenceTransformer", "ImageFeatures"
# Each head that is supported, as its `AutoModelFor` class is called, with the loader of its processor.
_HEADS = {
    "SequenceClassification": ("SEQUENCE_CLASSIFICATION", "AutoTokenizer"),
    "TokenClassification": ("TOKEN_CLASSIFICATION", "AutoTokenizer"),
    "CausalLM": ("CAUSAL_LM", "AutoTokenizer"),
    "ImageClassification": ("IMAGE_CLASSIFICATION", "AutoImageProcessor"),
    "SemanticSegmentation": ("SEMANTIC_SEGMENTATION", "AutoImageProcessor"),
    "ObjectDetection": ("OBJECT_DETECTION", "AutoImageProcessor"),
    "CTC": ("CTC", "AutoProcessor"),
    IMAGE_FEATURES: ("IMAGE", "AutoImageProcessor"),  # an encoder without a head, which `AutoModel` loads
}
_SAFELY = {"trust_remote_code": False}
_UNUSED = ("pooler.dense.weight", "pooler.dense.bias", "masked_spec_embed")  # checkpoints often lack these


class Pretrained(NamedTuple):
    """A transformers model with all that its pipeline uses."""

    module: Any
    head: str  # a key of `_HEADS`, or `SENTENCES`
    processor: Any  # a tokenizer or an image processor; for speech it holds an extractor and a tokenizer
    pooling: Pooling | None = None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences the progress bars and the advice of transformers."""
    logging = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def find_head(architecture: str) -> str | None:
    """Returns the head of a class of transformers, if it is one that is supported."""
    for head, (table, _) in _HEADS.items():
        for names in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values():
            if architecture in ((names,) if isinstance(names, str) else names):
                return head
    return None


def load_processor(head: str, source: str | Path, **settings: Any) -> Any:
    loader = _HEADS[head][1] if head in _HEADS else "AutoTokenizer"
    if loader == "AutoImageProcessor":  # the name at the package's top is a placeholder without torchvision
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(source, **_SAFELY, **settings)
    processor = getattr(transformers, loader).from_pretrained(source, **_SAFELY, **settings)
    if loader == "AutoTokenizer" and len(processor) <= len(processor.all_special_ids) + 1:
        raise OSError("it has no tokenizer; save that beside the model with save_pretrained")
    return processor


def explain_no_task(model: str) -> str:
    return (
        f"{model} has no supported task. Those are the classes of a text, of its tokens or of an image, the "
        "next token, segmentation, detection, CTC speech and embeddings. For embeddings of text, load or "
        "save the model with sentence-transformers, which records its pooling"
    )


def _choose_head(config: dict[str, Any], spec: str, *, has_pooling: bool) -> str:
    architecture = next(iter(config.get("architectures") or ()), "model of no stated class")
    if config.get("quantization_config"):
        raise InputError(
            f"{spec} is quantised; test it as a jaxcov.black_box, or give the model that it came from"
        )
    if head := SENTENCES if has_pooling else find_head(architecture):
        return head
    if config.get("auto_map"):
        raise InputError(
            f"{spec} needs code of its own, which jaxcov never runs; load the model yourself, and pass it "
            "as a PyTorch module with an example"
        )
    raise InputError(explain_no_task(f"{spec}, a {architecture},"))


def load_pretrained(checkpoint: PretrainedFolder) -> Pretrained:
    spec, folder = checkpoint.spec, checkpoint.folder
    pooling = read_pooling(folder)
    head = _choose_head(read_json(folder / "config.json"), spec, has_pooling=pooling is not None)
    loader = getattr(
        transformers, "AutoModel" if head in (SENTENCES, IMAGE_FEATURES) else f"AutoModelFor{head}"
    )
    try:
        with quietly():
            processor = load_processor(head, folder)
            config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
            module, report = loader.from_pretrained(
                folder,
                **_SAFELY,
                config=config,
                key_mapping=avoid_timm(config),
                weights_only=True,
                dtype=torch.float32,
                attn_implementation="eager",  # a configuration could otherwise name a kernel to download
                output_loading_info=True,
            )
    except Exception as error:  # transformers fails in many ways
        raise InputError(f"transformers cannot load {spec}: {first_line(error)}") from error
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith(_UNUSED)):
        raise InputError(f"{spec} lacks {len(missing)} weights, such as {missing[0]}, which would be random")
    if head == IMAGE_FEATURES and report["missing_keys"]:
        module.pooler = None  # which is random, as in DINO; the class token is the embedding
    return Pretrained(module, head, processor, pooling)
