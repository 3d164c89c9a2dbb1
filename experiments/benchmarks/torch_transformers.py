"""Coverage and input gradients of a Hugging Face classifier, as a skilled PyTorch user would batch them."""

from collections.abc import Callable, Iterator, Mapping

import torch
import transformers
from torch import Tensor, nn

from experiments.benchmarks.torch_coverage import TorchCoverage

# For each kind of model, the ends of the names of three modules in a block: the one that reads the heads,
# the one that reads the feed-forward units, and the block itself.
_PARTS: Mapping[str, tuple[str, str, str]] = {
    "distilbert": ("out_lin", "lin2", "TransformerBlock"),
    "vit": ("o_proj", "fc2", "ViTLayer"),
}


class TorchTransformer:
    """Runs a model with fused attention. Texts are sorted by length, and a batch is cut to its longest."""

    def __init__(self, name: str, *, reads_text: bool) -> None:
        head = "Sequence" if reads_text else "Image"
        loader = getattr(transformers, f"AutoModelFor{head}Classification")
        self.module = loader.from_pretrained(name, attn_implementation="sdpa").eval().requires_grad_(False)
        self.reads_text = reads_text

    def _prepare(self, x: Tensor) -> dict[str, Tensor]:
        if not self.reads_text:
            return {"pixel_values": x}
        x = x[:, : (x != 0).sum(1).max()]
        return {"input_ids": x, "attention_mask": x != 0}

    def _sort(self, x: Tensor) -> Tensor:
        return x[(x != 0).sum(1).argsort()] if self.reads_text else x

    def _read_neurons(self) -> Callable[[Tensor], list[Tensor]]:
        """Returns a function that gives the means over real tokens of each block's three kinds of neuron."""
        config, layers, shares = self.module.config, list[Tensor](), list[Tensor]()

        def keep(y: Tensor) -> None:
            layers.append((shares[0] @ y)[:, 0] if self.reads_text else y.mean(1))

        def keep_heads(_: nn.Module, given: tuple[Tensor]) -> None:
            keep(given[0].unflatten(2, (config.num_attention_heads, -1)).square().mean(3).sqrt())

        heads, units, block = _PARTS[config.model_type]
        for name, layer in self.module.named_modules():
            if name.endswith(heads):
                layer.register_forward_pre_hook(keep_heads)
            elif name.endswith(units):
                layer.register_forward_pre_hook(lambda _, given: keep(given[0]))
            elif type(layer).__name__ == block:
                layer.register_forward_hook(lambda _, __, y: keep(y))

        def run(x: Tensor) -> list[Tensor]:
            layers.clear()
            if (real := (inputs := self._prepare(x)).get("attention_mask")) is not None:
                shares[:] = [(real / real.sum(1, keepdim=True))[:, None]]
            self.module(**inputs)
            return layers

        return run

    def make_coverage(self, train: Tensor) -> Callable[[Tensor, int], int]:
        """Returns the function that measures five criteria on some rows, at some batch size."""
        cover = TorchCoverage(self._read_neurons(), self._sort(train))
        return lambda x, batch: cover(self._sort(x), batch)

    def _take_gradients(self, x: Tensor, batch: int) -> Iterator[Tensor]:
        for some in self._sort(x).split(batch):
            inputs = self._prepare(some)
            if self.reads_text:
                varied = inputs["inputs_embeds"] = self.module.get_input_embeddings()(inputs.pop("input_ids"))
            else:
                varied = inputs["pixel_values"] = some.clone()
            varied.requires_grad_()
            yield torch.autograd.grad(self.module(**inputs).logits[:, 0].sum(), varied)[0]

    def sum_gradients(self, x: Tensor, batch: int) -> float:
        """Returns the summed L1 norms of the first logit's gradients by the embeddings or the pixels."""
        return sum(float(gradient.abs().sum()) for gradient in self._take_gradients(x, batch))
