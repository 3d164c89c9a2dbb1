"""Tiny models of transformers with each of the usual kinds of tokenizer."""

import warnings

import torch
import transformers as hub

from tests.tiny_tokenizers import make_tokenizer

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
AWKWARD = [
    "Zoë's café wasn't charming \U0001f600 but the acting superb",
    '<p>The <b>movie</b> looks beautiful &amp; moving</p> <script>alert("story")</script>',
    "Nothing  works\tin this 東京 picture, visit https://example.org/story",
    "story",
]

_SPECIAL = {
    "wordpiece": {"pad_token": "[PAD]", "unk_token": "[UNK]"},
    "bpe": {"pad_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "unigram": {"pad_token": "<pad>", "unk_token": "<unk>"},
}
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def make_model(head, kind, names=TAGS):
    """Returns a BERT, a GPT-2 or an XLM-R, by the kind of its tokenizer, and that tokenizer."""
    tokenizer = hub.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(kind), **_SPECIAL[kind])
    config = {"wordpiece": hub.BertConfig, "bpe": hub.GPT2Config, "unigram": hub.XLMRobertaConfig}[kind]
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2} if kind == "bpe" else _ENCODER
    config = config(
        **sizes,
        vocab_size=len(tokenizer),
        max_position_embeddings=98,
        initializer_range=0.7 if head == "CausalLM" else 0.4,
        id2label=dict(enumerate(names)),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.pad_token_id),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(hub, f"AutoModelFor{head}").from_config(config).eval(), tokenizer


class _Logits(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, input_ids, attention_mask):
        return self.module(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def export(module, path):
    module.set_attn_implementation("eager")
    names, x = ["input_ids", "attention_mask"], torch.full((2, 7), 9)
    axes, mask = {name: {0: "batch", 1: "steps"} for name in names}, torch.ones_like(x).tril(5)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Logits(module).eval(), (x, mask), path, input_names=names, dynamic_axes=axes, dynamo=False
        )
    return path
