"""Tiny twins of Hugging Face models: random weights, and a tokenizer or processor that is made here.

`make_twin(kind, folder)` writes one of `KINDS`, and `hub_twin(kind)` keeps one for the whole process.
"""

import functools
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hub
from tokenizers import pre_tokenizers

from jaxcov.methods.common import predict_rows
from jaxcov.planning.inputs import load_inputs

WORDS = """the a an and but not very is was it this that of in to at film movie story plot acting end good
great fine bad dull awful long much better anna paris london works lives""".split()  # noqa: SIM905
SENTIMENTS, RELATIONS = ("NEGATIVE", "POSITIVE"), ("entailment", "neutral", "contradiction")
TAGS, THINGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC"), ("cat, house cat", "dog", "bird")

_ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_SPREAD = {"initializer_range": 0.3}  # so that the answers depend on the input
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
_TWO_SIDES = {"d_model": 16, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "ffn_dim": 24, "attention_heads": 2}.items()
}


def _labels(names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}


def _word_pieces(kind=hub.BertTokenizer):
    letters = string.ascii_lowercase + string.digits
    pieces = [*WORDS, *letters, *string.punctuation, *(f"##{end}" for end in (*letters, "ing", "ed", "ly"))]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])
    return kind(vocab={token: n for n, token in enumerate(tokens)}, model_max_length=64)


def _bert(kind, names=()):
    tokenizer, labels = _word_pieces(), _labels(names) if names else {}
    config = hub.BertConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, **_ENCODER, **_SPREAD, **labels
    )
    return kind(config), tokenizer


def _distilbert():
    tokenizer = _word_pieces(hub.DistilBertTokenizer)
    sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 64}
    config = hub.DistilBertConfig(vocab_size=len(tokenizer), **sizes, **_SPREAD, **_labels(SENTIMENTS))
    return hub.DistilBertForSequenceClassification(config), tokenizer


def _gpt2():
    merges = list(dict.fromkeys((f"Ġ{word[:n]}", word[n]) for word in WORDS for n in range(len(word))))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = hub.GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=merges)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    ends = {"bos_token_id": len(tokens) - 1, "eos_token_id": len(tokens) - 1}
    return hub.GPT2LMHeadModel(hub.GPT2Config(vocab_size=len(tokens), **sizes, **ends, **_SPREAD)), tokenizer


def _bart():
    tokenizer = _word_pieces(hub.DistilBertTokenizer)
    marks = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    config = hub.BartConfig(vocab_size=len(tokenizer), **_TWO_SIDES, **marks, **_labels(RELATIONS))
    return hub.BartForSequenceClassification(config), tokenizer


def _dinov2():
    config = hub.Dinov2Config(image_size=56, patch_size=8, **_ENCODER | {"num_hidden_layers": 1}, **_SPREAD)
    return hub.Dinov2Model(config), hub.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)


def _yolos():
    config = hub.YolosConfig(image_size=[64, 96], num_detection_tokens=5, **_ENCODER, **_labels(THINGS))
    processor = hub.YolosImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 112})
    return hub.YolosForObjectDetection(config), processor


def _vit():
    config = hub.ViTConfig(image_size=32, patch_size=8, **_ENCODER, **_SPREAD, **_labels(THINGS))
    return hub.ViTForImageClassification(config), hub.ViTImageProcessorPil(size={"height": 32, "width": 32})


def _resnet():
    model = hub.ResNetForImageClassification(hub.ResNetConfig(**_RESNET, **_labels(THINGS)))
    return model, hub.ConvNextImageProcessorPil(size={"shortest_edge": 28}, crop_pct=0.875)


def _segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    stages |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2}
    config = hub.SegformerConfig(**stages, decoder_hidden_size=8, **_SPREAD, **_labels(THINGS))
    return hub.SegformerForSemanticSegmentation(config), hub.SegformerImageProcessorPil(size=32)


def _detr():
    backbone = hub.ResNetConfig(**_RESNET, out_features=["stage2"])
    config = hub.DetrConfig(backbone_config=backbone, num_queries=6, **_TWO_SIDES, **_labels(THINGS))
    return hub.DetrForObjectDetection(config), hub.DetrImageProcessorPil(
        size={"shortest_edge": 32, "longest_edge": 56}
    )


def _wav2vec2():
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "vocab.json")).write_text(
            json.dumps({token: n for n, token in enumerate(tokens)})
        )
        tokenizer = hub.Wav2Vec2CTCTokenizer(file)
    front = {"conv_dim": [8, 8, 8], "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
    front |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    model = hub.Wav2Vec2ForCTC(hub.Wav2Vec2Config(vocab_size=len(tokens), **front, **_ENCODER, **_SPREAD))
    return model, hub.Wav2Vec2Processor(hub.Wav2Vec2FeatureExtractor(), tokenizer)


KINDS = {
    "sentiment": _distilbert,
    "pairs": lambda: _bert(hub.BertForSequenceClassification, RELATIONS),
    "tagging": lambda: _bert(hub.BertForTokenClassification, TAGS),
    "embedding": lambda: _bert(hub.BertModel),
    "causal": _gpt2,
    "vit": _vit,
    "resnet": _resnet,
    "segmentation": _segformer,
    "detection": _detr,
    "speech": _wav2vec2,
    "bart": _bart,
    "dinov2": _dinov2,
    "yolos": _yolos,
}


def _write_pooling(folder):
    """Writes the files by which sentence-transformers takes the mean of the tokens, and normalises it."""
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 48, "do_lower_case": False},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def make_twin(kind, folder, seed=0):
    """Writes a twin to the folder, and returns the model in eval mode with its processor."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, processor = KINDS[kind]()
        for name, weight in model.named_parameters():
            if name.endswith("bias"):  # zeros would hide one that is lost
                weight.data.normal_(0, 0.05)
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    if kind == "embedding":
        _write_pooling(Path(folder))
    return model, processor


@functools.cache
def _kept_twin(kind):
    keeper = tempfile.TemporaryDirectory()
    return keeper, make_twin(kind, Path(keeper.name, kind))


def hub_twin(kind):
    """Returns the spec for `--model`, the model and its processor. None of them may be changed."""
    keeper, (model, processor) = _kept_twin(kind)
    return f"hf:{Path(keeper.name, kind)}", model, processor


def run_on_data(spec, data, **settings):
    """Returns a model's outputs for raw data, which is read and scaled as a job does it."""
    inputs = load_inputs([spec], data, None, settings)
    (model,), rows = inputs.models, np.arange(len(inputs.data))
    flat = predict_rows(inputs.subjects[0], inputs.inferred.domain, inputs.data, rows)
    return np.reshape(flat, (len(rows), *model.graph.nodes[-1].shape))
