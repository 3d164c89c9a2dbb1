"""Gives a real tokenizer to a model whose source has none."""

import copy
import dataclasses
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_instance
from jaxcov.core.task import find_task
from jaxcov.data.dataset import Dataset
from jaxcov.data.settings import LEFT, RIGHT
from jaxcov.data.tokens.subwords import SubwordVocabulary
from jaxcov.graph.model import Model
from jaxcov.graph.saving import SUFFIX
from jaxcov.importers.live import Live
from jaxcov.importers.padding import MASK_INPUTS, TYPE_INPUTS
from jaxcov.importers.signatures import Signature

_MASKS = (*MASK_INPUTS, "mask")
_FLAGS_OF_PADDING = ("padding_mask", "key_padding_mask", "src_key_padding_mask")  # as PyTorch's layers take


def _derive_arguments(module: Any, vocabulary: SubwordVocabulary) -> Any:
    """Returns a PyTorch module that takes the tokens alone, and shares its layers with this one."""
    signature = Signature.of(module.forward)
    known = (*_MASKS, *_FLAGS_OF_PADDING, *(TYPE_INPUTS if vocabulary.separator is not None else ()))
    derived = [name for name in signature.names[1:] if name in known]
    derived += [name for name in signature.required[1:] if name in TYPE_INPUTS]
    is_compiled = is_instance(module, "torch.jit", "ScriptModule")
    if is_compiled or not derived or not set(signature.required[1:]) <= set(derived):
        return module

    def forward(self: Any, input_ids: Any) -> Any:
        real = input_ids != (-1 if vocabulary.padding is None else vocabulary.padding)
        values = dict.fromkeys(_MASKS, real.long()) | dict.fromkeys(_FLAGS_OF_PADDING, ~real)
        values |= dict.fromkeys(TYPE_INPUTS, vocabulary.find_types(input_ids))
        return type(module).forward(self, input_ids, **{name: values[name] for name in derived})

    twin = copy.copy(module)
    twin.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return twin


def take_tokens_alone(live: Live, vocabulary: SubwordVocabulary) -> Live:
    """Makes a module derive its attention mask and its token types, as the tokenizer would."""
    if not live.is_torch or (module := _derive_arguments(live.module, vocabulary)) is live.module:
        return live
    return dataclasses.replace(live, module=module, example=None)


def pair_with_tokenizer(spec: Any, source: Any, vocabulary: SubwordVocabulary) -> Any:
    """Returns a lone model of transformers with the tokenizer, so that it keeps its task and its classes."""
    if not is_instance(spec, "transformers.modeling_utils", "PreTrainedModel"):
        return spec
    if hasattr(source, "backend_tokenizer"):
        return spec, source
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    names = [name for name in ("attention_mask", *TYPE_INPUTS) if name in Signature.of(spec.forward).names]
    return spec, PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(vocabulary.to_json()), model_input_names=["input_ids", *names]
    )


def attach_tokenizer(model: Model, vocabulary: SubwordVocabulary) -> Model:
    """Returns the model with the tokenizer, unless it has that one already. Refuses one that is not its."""
    if own := model.vocabulary:
        if not isinstance(own, SubwordVocabulary) or own.tokens[: len(vocabulary)] != vocabulary.tokens:
            raise InputError(f"{model.name} has a vocabulary of its own, which is not that of --tokenizer")
        return model
    if model.graph.inputs:
        names = ", ".join(each.name for each in model.graph.inputs)
        raise InputError(
            f"--tokenizer supplies tokens, their mask and their types, but {model.name} takes {names}; "
            "export or wrap it so that it takes only those"
        )
    if not model.is_black_box and not model.graph.vocabulary:
        raise InputError(f"--tokenizer does not suit {model.name}, which has no embedding of tokens")
    # A padding token may have been added that the model never sees.
    if (size := model.graph.vocabulary) and len(set(range(size, len(vocabulary))) - vocabulary.special):
        raise InputError(
            f"--tokenizer has {len(vocabulary):,} tokens, but {model.name} knows only {size:,}; "
            "give the one that it was trained with"
        )
    return model.changed(vocabulary=vocabulary, given_tokenizer=vocabulary)


def check_padding_side(model: Model, rows: Dataset, task: str | None) -> None:
    """Asks for the side if the tokenizer pads on the left, since a model may or may not rely on that."""
    if rows.texts is None or not isinstance(rows.vocabulary, SubwordVocabulary):
        return
    if not model.given_tokenizer:
        if rows.options.padding_side == LEFT and not str(model.source and model.source.spec).endswith(SUFFIX):
            raise InputError(f"{model.name} reads each text as if it were alone; leave out --padding_side")
    elif rows.vocabulary.pads_left and not (rows.options.padding_side or find_task(task).predicts_next):
        raise InputError(
            f"the tokenizer pads on the left. Give --padding_side={LEFT} and the --length in use if "
            f"{model.name} relies on that, or --padding_side={RIGHT} if it finds the end of a text by itself"
        )
