"""The operations of a graph."""

from jaxcov.models.ops.arithmetic import Formula, Summarise
from jaxcov.models.ops.attention import BatchDot, MultiHeadAttention
from jaxcov.models.ops.base import (
    PRECISION,
    Op,
    Padding,
    Shape,
    Stochastic,
    Tensor,
    Weight,
    Weights,
    add_bias,
)
from jaxcov.models.ops.basic import Activate, Dense, Dropout, Merge, PRelu, Rescale
from jaxcov.models.ops.decoder import AnswerMask, AttentionDecoder
from jaxcov.models.ops.norm import BatchNorm, GroupNorm, LayerNorm, Standardise, UnitLength
from jaxcov.models.ops.recurrent import Recurrent, Steps
from jaxcov.models.ops.shaping import Concatenate, Reshape, Slice, Transpose
from jaxcov.models.ops.sound import LogMel, SoundMask
from jaxcov.models.ops.spatial import (
    AveragePool,
    Conv,
    ConvTranspose,
    GlobalPool,
    MaxPool,
    Pad,
    Resample,
    Windowed,
)
from jaxcov.models.ops.stepwise import EachStep
from jaxcov.models.ops.tensor import Constant, OneHot
from jaxcov.models.ops.tokens import Embedding, FillPadding, FirstSteps, LastStep, Mask, ThroughPadding, Whole
