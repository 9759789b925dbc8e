"""The versions of the saved format. A graph of an older one is brought up to date before it is read."""

from collections.abc import Callable

from opframe.errors import FormatError
from opframe.graph.records import Record

# The ops that were built in when version 1 was written. This list never changes.
_BUILT_IN_AT_1 = """
    Identity Transpose NCHW2NHWC NHWC2NCHW ChannelShuffle ChannelShuffleGradient Reshape Expand Concat Split Slice
    SliceGradient Pad PadGradient Gather GatherGradient Im2Col Col2Im Conv ConvInputGradient ConvWeightGradient
    ConvTranspose MaxPool MaxPoolGradient AveragePool AveragePoolGradient GlobalMaxPool GlobalAveragePool AffineGrid
    AffineGridGradient GridSample GridSampleGradient Resize ResizeGradient DepthToSpace SpaceToDepth MatMul FC
    ReduceSum ReduceMean ReduceMax SumTo ChannelSum Softmax LogSoftmax SoftmaxWithLoss OneHotLike SpatialBN
    SpatialBNTrain LayerNormalization InstanceNormalization LRN RandomUniform Dropout Add Sub Mul Div Pow Max Min Sum
    Neg Abs Exp Expm1 Log Log1p Sqrt Sin Cos Erf Floor Round Less LessOrEqual Equal And Or Not Where Cast Relu
    ReluGradient LeakyRelu PRelu Clip Sigmoid Tanh Softplus HardSwish Swish Elu HardSigmoid Gelu Allreduce Broadcast
    RankLike QuantizeLinear DequantizeLinear ConvInteger QLinearConv MatMulInteger QLinearMatMul
"""


def _from_1(graph: Record) -> None:
    """Add `plugin` to each op. In version 1 no plugin could take a built-in op's name, so the name tells."""
    built_in, nodes = set(_BUILT_IN_AT_1.split()), graph.get("nodes")
    for node in nodes if isinstance(nodes, list) else ():
        if isinstance(node, dict) and isinstance(node.get("type"), str):
            node["plugin"] = node["type"] not in built_in


# A migration edits a graph into one of the next version. It skips what is damaged, which the reader then refuses.
_MIGRATIONS: list[Callable[[Record], None]] = [_from_1]
VERSION = len(_MIGRATIONS) + 1


def migrations_from(version: str) -> list[Callable[[Record], None]]:
    """The steps that bring a graph of this version up to date, in order."""
    if version not in map(str, range(1, VERSION + 1)):
        hint = "; upgrade opframe" if version.isdecimal() and version != "0" else ""
        raise FormatError(f"it has format version {version:.40}, and this opframe reads 1 to {VERSION}{hint}")
    return _MIGRATIONS[int(version) - 1 :]
