"""The settings that choose which layers of a model count as neurons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxcov.core.options import TEXT, Options, one_of, option
from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.blocks.neurons import choose_neurons
from jaxcov.graph.graph import Graph

BY_BLOCKS, BY_LAYERS = "blocks", "layers"


@dataclass(frozen=True)
class LayerOptions(Options):
    layers: str | None = option(
        TEXT, None, "Count only the layers whose name this regular expression is found in."
    )
    exclude_layers: str | None = option(
        TEXT, None, "Leave out the layers whose name this expression is found in."
    )
    neurons: str | None = option(
        one_of(BY_BLOCKS, BY_LAYERS),
        None,
        f"A transformer's neurons: the heads, feed-forward units and outputs of its {BY_BLOCKS} "
        f"(the default), or those of all its {BY_LAYERS}.",
    )

    def keep(self, *names: str) -> bool:
        """Tells whether a layer that goes by any of these names counts."""
        kept = any(re.search(self.layers or "", name) for name in names)
        return kept and not any(re.search(self.exclude_layers or "(?!)", name) for name in names)

    def count_neurons(self, graph: Graph, blocks: Sequence[TransformerBlock]) -> dict[str, int]:
        """Returns the layers that count, each with its number of neurons."""
        blocks = () if self.neurons == BY_LAYERS else blocks
        return choose_neurons(graph, blocks, self.layers, self.exclude_layers)
