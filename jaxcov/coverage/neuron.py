"""Neuron coverage (Pei, Cao, Yang and Jana, "DeepXplore", SOSP 2017)."""

from jaxtyping import Array, Bool

from jaxcov.coverage.criterion import Criterion
from jaxcov.models.trace import Trace


class RawNeuronCoverage(Criterion):
    """NC = |{n : a_n(x) > t for some x}| / N, where a_n is a unit's output or a feature map's mean.

    This is the paper's formula.
    """

    t: float = 0.0

    def bits(self, trace: Trace) -> Bool[Array, "b n"]:
        return trace.neurons() > self.t


class NeuronCoverage(Criterion):
    """NC after each layer's whole tensor is scaled to [0, 1], input by input; a constant one covers nothing.

    This is what DeepXplore's program computes, and what its published figures measure.
    """

    t: float = 0.0

    def bits(self, trace: Trace) -> Bool[Array, "b n"]:
        return trace.neurons(scaled=True) > self.t
