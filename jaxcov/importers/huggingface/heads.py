"""Modules that give a transformers model one input and one output, for each kind of data."""

import abc
import contextlib
import copy
import functools
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from jaxcov.core.errors import InputError
from jaxcov.core.task_names import (
    CLASSES,
    CTC,
    DETECTION,
    EMBEDDING,
    MULTILABEL,
    NEXT_TOKEN,
    REGRESSION,
    SEGMENTATION,
)
from jaxcov.data.tokens.subwords import read_tokenizer
from jaxcov.data.tokens.vocabulary import CHARACTERS, Vocabulary
from jaxcov.graph.ops import Shape
from jaxcov.importers.huggingface.pictures import study_processor
from jaxcov.importers.huggingface.pooling import Pooling
from jaxcov.importers.huggingface.pretrained import IMAGE_FEATURES, SENTENCES, Pretrained

_TASKS = {
    "TokenClassification": "token_classes",
    "CausalLM": NEXT_TOKEN,
    "SemanticSegmentation": SEGMENTATION,
    "ObjectDetection": DETECTION,
    "CTC": CTC,
    SENTENCES: EMBEDDING,
    IMAGE_FEATURES: EMBEDDING,
}
_TEXTS = ("The film was good", "A dull story, and the end is not much better.")
_TRIAL_TOKENS = 32
_CERTAIN = 30.0  # the logit of a blank in a frame of padding, where all others are 0

# A batch, and what the pipeline gives for each row's real steps.
Probes = tuple[np.ndarray, list[torch.Tensor]]


def _find_task(head: str, config: Any) -> str:
    if config.problem_type == "multi_label_classification" and head not in _TASKS:
        return MULTILABEL
    is_score = config.problem_type == "regression" or config.num_labels == 1
    return _TASKS.get(head, REGRESSION if is_score else CLASSES)


class Head(nn.Module, abc.ABC):
    """Holds the model's layers as its own, so that they keep their names."""

    shape: Shape  # of an input, until there is data
    open_axes: tuple[int, ...] = (1,)

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        module = pretrained.module
        self.__dict__.update(
            _modules=module._modules, _parameters=module._parameters, _buffers=module._buffers
        )
        self.pretrained, self.task = pretrained, _find_task(pretrained.head, module.config)
        self.fields: dict[str, Any] = {"task": self.task}
        names = tuple(str(name) for _, name in sorted(module.config.id2label.items()))
        are_placeholders = names == tuple(f"LABEL_{number}" for number in range(len(names)))
        if self.task not in (REGRESSION, NEXT_TOKEN, CTC, EMBEDDING) and not are_placeholders:
            self.fields["classes"] = names

    @abc.abstractmethod
    def make_example(self) -> dict[str, torch.Tensor]:
        """Returns the arguments to trace with. Their open sizes are not those of the probes."""

    @abc.abstractmethod
    def probe(self) -> Probes:
        """Returns inputs and the model's own outputs, against which the translation is checked."""


class TextHead(Head):
    """Takes tokens that are padded on the right."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        tokenizer, pooling = copy.copy(pretrained.processor), pretrained.pooling
        longest = (pooling and pooling.longest) or tokenizer.model_max_length
        positions = getattr(pretrained.module.config, "max_position_embeddings", 0)
        table = getattr(
            getattr(pretrained.module.base_model, "embeddings", None), "position_embeddings", None
        )
        if (skipped := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts from behind that
            positions -= skipped + 1
        tokenizer.model_max_length = min(longest, positions) if positions > 0 else longest
        self.vocabulary = self.fields["vocabulary"] = read_tokenizer(tokenizer)
        if self.task == NEXT_TOKEN:
            self.fields["output_vocabulary"] = self.vocabulary
        elif self.vocabulary.padding is None:
            raise InputError("its tokenizer has no padding token; set its pad_token, and save it again")
        self.fields["input_name"], self.shape = "input_ids", (min(_TRIAL_TOKENS, tokenizer.model_max_length),)
        self.encode = functools.partial(
            tokenizer, truncation=True, max_length=self.shape[0], return_tensors="pt"
        )
        self.has_types = (
            self.vocabulary.separator is not None and "token_type_ids" in tokenizer.model_input_names
        )

    def _run(self, **inputs: torch.Tensor) -> torch.Tensor:
        module, _, _, pooling = self.pretrained
        result = module(
            **inputs, **({"use_cache": False} if self.task == NEXT_TOKEN else {}), return_dict=True
        )
        return pooling(result.last_hidden_state, inputs["attention_mask"]) if pooling else result.logits

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        if self.task == NEXT_TOKEN:  # no token sees the padding, which follows it
            return self._run(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.has_types:
            ends = (input_ids == self.vocabulary.separator).long()
            inputs["token_type_ids"] = (ends.cumsum(1) > ends).long()
        if (module := self.pretrained.module).config.is_encoder_decoder:
            # BART finds the last end token by a selection whose size depends on the data.
            states = module.base_model(**inputs, use_cache=False, return_dict=True).last_hidden_state
            return module.classification_head(Pooling(("lasttoken",), False, None)(states, attention_mask))
        return self._run(**inputs)

    def make_example(self) -> dict[str, torch.Tensor]:
        tokens = self.encode(_TEXTS[1])["input_ids"][:, :1].repeat(1, 5)
        return {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 1, 1, 0]])}

    def probe(self) -> Probes:
        rows = [self.encode(_TEXTS[0]), self.encode(_TEXTS[1]), self.encode(*_TEXTS)]
        x = np.full((len(rows), *self.shape), self.vocabulary.padding or 0)
        for padded, row in zip(x, rows, strict=True):
            padded[: row["input_ids"].shape[1]] = row["input_ids"][0]
        return x, [self._run(**row)[0] for row in rows]


class ImageHead(Head):
    """Takes normalised images with their channels first.

    A classifier or an encoder crops them itself. Its findings then have the size that the processor resizes
    to, and so pass through the processor unchanged.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        study = study_processor(pretrained.processor, crops_later=self.task not in (SEGMENTATION, DETECTION))
        self.shape, self.crop, self.is_open = study.shape, study.crop, study.is_open
        self.open_axes = (2, 3) if study.crop or study.is_open else ()
        self.fields |= {"input_name": "pixel_values", "preprocessing": study.preprocessing}
        self.fields["reading"] = tuple(study.reading.items())

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(self.crop or (), 2):
            pixel_values = pixel_values.narrow(axis, (pixel_values.shape[axis] - size) // 2, size)
        result = self.pretrained.module(pixel_values=pixel_values, return_dict=True)
        if self.pretrained.head == IMAGE_FEATURES:
            pooled = result.get("pooler_output")
            if pooled is None and not hasattr(self.pretrained.module.embeddings, "cls_token"):
                raise InputError("it neither pools its features nor has a class token")
            return result.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        if self.pretrained.head == "SemanticSegmentation":
            maps = nn.functional.interpolate(result.logits, pixel_values.shape[2:], mode="bilinear")
            return maps.permute(0, 2, 3, 1)
        if self.pretrained.head != "ObjectDetection":
            return result.logits
        if result.logits.shape[2] != self.pretrained.module.config.num_labels + 1:
            raise InputError('only detectors with a class for "no object" are supported, as DETR has one')
        return torch.cat([result.pred_boxes, result.logits], 2)

    def make_example(self) -> dict[str, torch.Tensor]:
        channels, height, width = self.shape
        return {
            "pixel_values": torch.zeros(1, channels, height + 40 * self.is_open, width + 72 * self.is_open)
        }

    def probe(self) -> Probes:
        x = np.random.default_rng(0).normal(size=(1, *self.shape)).astype(np.float32)
        return x, [self(torch.from_numpy(x))[0]]


def _standardise(x: torch.Tensor, real: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Gives the last axis a mean of 0 and a variance of 1 over the steps that are real."""
    shares = real / real.sum(-1, keepdim=True).clamp(min=1)
    centred = x - (x * shares).sum(-1, keepdim=True)
    return centred / ((centred * centred * shares).sum(-1, keepdim=True) + epsilon).sqrt()


class SpeechHead(Head):
    """Takes a waveform that is filled up with zeros, and gives what the model gives for the clip alone.

    That needs more than an attention mask: wav2vec 2.0 also normalises its first layer over time.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        module, extractor = pretrained.module, getattr(pretrained.processor, "feature_extractor", None)
        if extractor is None or extractor.model_input_names[0] != "input_values":
            raise InputError(
                "its processor must give the waveform, as wav2vec 2.0's does, and not a spectrogram"
            )
        tokenizer, self.blank = pretrained.processor.tokenizer, module.config.pad_token_id
        tokens = tokenizer.convert_ids_to_tokens(range(module.config.vocab_size))
        marks = (tokenizer.unk_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        unknown, start, end = (mark if mark in range(len(tokens)) else None for mark in marks)
        spelt = tuple(" " if token == tokenizer.word_delimiter_token else token for token in tokens)
        self.shape, self.extractor = (extractor.sampling_rate,), extractor
        self.fields |= {
            "input_name": "input_values",
            "sample_rate": extractor.sampling_rate,
            "output_vocabulary": Vocabulary(spelt, CHARACTERS, None, unknown, start, end, self.blank),
        }

    def forward(self, input_values: torch.Tensor) -> torch.Tensor:
        module = self.pretrained.module
        places = torch.ones_like(input_values).cumsum(1)
        length = (places * (input_values != 0)).amax(1, keepdim=True)
        real, frames = (places <= length).float(), [length]
        for kernel, stride in zip(module.config.conv_kernel, module.config.conv_stride, strict=True):
            frames.append(((frames[-1] - kernel + 0.5) / stride).floor() + 1)

        def flag(steps: Any, count: torch.Tensor) -> torch.Tensor:
            return torch.arange(steps).float()[None] < count

        def normalise(layer: nn.GroupNorm, x: torch.Tensor) -> torch.Tensor:
            standard = _standardise(x, flag(x.shape[2], frames[1]).float()[:, None], layer.eps)
            return standard * layer.weight[:, None] + layer.bias[:, None]

        changes = [
            (module.base_model, "_get_feature_vector_attention_mask", lambda n, *_, **__: flag(n, frames[-1]))
        ]
        norms = (layer for layer in module.modules() if isinstance(layer, nn.GroupNorm))
        changes += [(layer, "forward", functools.partial(normalise, layer)) for layer in norms]
        with contextlib.ExitStack() as undo:
            for owner, name, function in changes:
                undo.enter_context(mock.patch.object(owner, name, function))
            x = _standardise(input_values, real, 1e-7) if self.extractor.do_normalize else input_values
            logits = module(x, attention_mask=real, return_dict=True).logits
        silence = _CERTAIN * (torch.arange(module.config.vocab_size) == self.blank)
        return torch.where(flag(logits.shape[1], frames[-1])[..., None], logits, silence)

    def make_example(self) -> dict[str, torch.Tensor]:
        return {"input_values": torch.ones(1, self.shape[0] // 3)}

    def probe(self) -> Probes:
        x = np.random.default_rng(0).uniform(-0.3, 0.4, (2, *self.shape)).astype(np.float32)
        x[1, len(x[1]) // 2 :] = 0
        extract = functools.partial(
            self.extractor, sampling_rate=self.extractor.sampling_rate, return_tensors="pt"
        )
        return x, [
            self.pretrained.module(**extract(np.trim_zeros(row)), return_dict=True).logits[0] for row in x
        ]


def make_head(pretrained: Pretrained) -> Head:
    if pretrained.head == "CTC":
        return SpeechHead(pretrained)
    return (ImageHead if pretrained.module.main_input_name == "pixel_values" else TextHead)(pretrained)
