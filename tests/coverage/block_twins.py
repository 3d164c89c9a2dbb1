"""Tiny transformers with random weights, and the values that PyTorch itself gives their neurons."""

import functools
import re

import numpy as np
import torch
from torch import nn

import jaxcov

TOKENS, WIDTH, HEADS, UNITS = 30, 12, 3, 20
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": UNITS}
# In each block: the projection of the heads, and that of the feed-forward units.
PROJECTIONS = {
    "bert": ("attention.output.dense", r"\d.output.dense"),
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "vit": ("o_proj", "fc2"),
    "llama": ("o_proj", "down_proj"),
    "neox": ("attention.dense", "dense_4h_to_h"),
}


class Masked(nn.Module):
    """Hides token 0 from a model of the transformers library."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids, attention_mask=(ids != 0).long()).logits


def sentences(rows=6, length=9, longest=7, seed=0):
    rng = np.random.default_rng(seed)
    ids = np.zeros((rows, length), np.int64)
    for row in ids:
        size = rng.integers(3, longest + 1)
        row[:size] = rng.integers(1, TOKENS, size)
    return ids


@functools.cache
def make_module(kind, blocks=2):
    import transformers as hf

    torch.manual_seed(0)
    sizes = _SIZES | {"num_hidden_layers": blocks, "initializer_range": 0.4}
    text = sizes | {"vocab_size": TOKENS, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **sizes)).eval()
    if kind == "bert":
        inner = hf.BertForSequenceClassification(hf.BertConfig(**text))
    elif kind == "gpt2":
        inner = hf.GPT2LMHeadModel(hf.GPT2Config(n_inner=UNITS, **text))
    elif kind == "neox":  # whose attention and feed-forward network run side by side
        inner = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(rotary_pct=0.5, **text))
    else:
        inner = hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **text))
    return Masked(inner).eval()


def make_inputs(kind):
    return np.random.default_rng(0).random((4, 3, 8, 8), np.float32) if kind == "vit" else sentences()


@functools.cache
def load_twin(kind, blocks=2):
    return jaxcov.load_model(make_module(kind, blocks), make_inputs(kind))


def measure_heads(joined, heads=HEADS):
    return np.sqrt((np.asarray(joined).reshape(*joined.shape[:2], heads, -1) ** 2).mean(axis=3))


def hook_parts(module, projections, heads=HEADS, **inputs):
    """Returns each part's values by token, from forward hooks and `output_hidden_states`."""
    seen, hooks = ([], []), []
    for name, layer in module.named_modules():
        for pattern, own in zip(projections, seen, strict=True):
            if re.search(f"{pattern}$", name):
                hooks.append(layer.register_forward_pre_hook(lambda _, x, own=own: own.append(x[0].numpy())))
    module.config.tie_last_hidden_states = False  # so that the last is not taken after the final norm
    with torch.no_grad():
        states = module(**{k: torch.as_tensor(v) for k, v in inputs.items()}, output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    parts = {}
    for number, (joined, units, output) in enumerate(zip(*seen, states.hidden_states[1:], strict=True), 1):
        own = {"attention": measure_heads(joined, heads), "feed_forward": units, "output": output.numpy()}
        parts |= {f"block{number}.{kind}": values for kind, values in own.items()}
    return parts


def hook_twin(kind, x, blocks=2):
    module = make_module(kind, blocks)
    if kind == "vit":
        return hook_parts(module, PROJECTIONS[kind], pixel_values=x)
    return hook_parts(module.inner, PROJECTIONS[kind], input_ids=x, attention_mask=np.int64(x != 0))


def assert_profiled(profile, parts, real=None, tolerance=1e-4):
    """Checks a profile's ranges against the means of these values over the real tokens."""
    for name, values in parts.items():
        weights = np.ones(values.shape[:2]) if real is None else real
        means = (values * weights[..., None]).sum(axis=1) / weights.sum(axis=1, keepdims=True)
        expected = means.min(axis=0), means.max(axis=0), means.mean(axis=0)
        np.testing.assert_allclose(profile.ranges[name][:3], expected, tolerance, tolerance, err_msg=name)
