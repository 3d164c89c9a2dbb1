"""The operations of a graph."""

from jaxcov.graph.ops.arithmetic import Formula, Summarise
from jaxcov.graph.ops.attention import BatchDot, MultiHeadAttention
from jaxcov.graph.ops.base import PRECISION, Op, Padding, Shape, Stochastic, Tensor, Weight, Weights, add_bias
from jaxcov.graph.ops.basic import Activate, Dense, Dropout, Merge, PRelu, Rescale
from jaxcov.graph.ops.decoder import AnswerMask, AttentionDecoder
from jaxcov.graph.ops.norm import BatchNorm, GroupNorm, LayerNorm, Standardise, UnitLength
from jaxcov.graph.ops.recurrent import Recurrent, Steps
from jaxcov.graph.ops.shaping import Concatenate, Reshape, Slice, Transpose
from jaxcov.graph.ops.sound import LogMel, SoundMask
from jaxcov.graph.ops.spatial import (
    AveragePool,
    Conv,
    ConvTranspose,
    GlobalPool,
    MaxPool,
    Pad,
    Resample,
    Windowed,
)
from jaxcov.graph.ops.stepwise import EachStep
from jaxcov.graph.ops.tensor import Constant, OneHot
from jaxcov.graph.ops.tokens import Embedding, FillPadding, FirstSteps, LastStep, Mask, ThroughPadding, Whole
