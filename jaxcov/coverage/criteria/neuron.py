"""Neuron coverage (Pei, Cao, Yang and Jana, "DeepXplore", SOSP 2017)."""

from jaxtyping import Array, Bool

from jaxcov.core.options import FINITE, SHARE
from jaxcov.coverage.criteria.bits import DenseBits
from jaxcov.coverage.criterion import setting
from jaxcov.coverage.reading import NEURONS, SCALED, Activations


class RawNeuronCoverage(DenseBits):
    """NC = |{n : a_n(x) > t for some x}| / N, where a_n is a unit's output or a feature map's mean.

    This is the paper's formula.
    """

    about = "Neurons whose value passes t"
    t: float = setting(FINITE, 0.0)

    def observe(self, activations: Activations) -> Bool[Array, "b n"]:
        return activations[NEURONS] > self.t


class NeuronCoverage(DenseBits):
    """NC after each layer's whole tensor is scaled to [0, 1], input by input; a constant one covers nothing.

    This is what DeepXplore's program computes, and what its published figures measure.
    """

    about = "Neurons that pass t once their layer is scaled to [0, 1]"
    needs = (SCALED,)
    t: float = setting(SHARE, 0.0)

    def observe(self, activations: Activations) -> Bool[Array, "b n"]:
        return activations[SCALED] > self.t
