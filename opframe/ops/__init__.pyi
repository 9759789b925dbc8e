# Generated from ops.yaml by scripts/generate_docs.py.
# fmt: off
# ruff: noqa: E501
# A call gives blobs if any input is a blob, so results are typed Any.

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from opframe.errors import SchemaError
from opframe.ops.control import If as If
from opframe.ops.control import Loop as Loop
from opframe.ops.control import Scan as Scan
from opframe.schema.size import Size

_Size: TypeAlias = int | str | Size
_Name: TypeAlias = str | Sequence[str] | None

class UnknownOp(SchemaError, AttributeError): ...

def __getattr__(name: str) -> Any: ...

def Identity(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """A copy of `X`."""

def StopGradient(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The value of `X`, through which no gradient flows; also known as `detach`. In a compiled net it costs nothing."""

def Transpose(X: Any, /, *, axes: int | Sequence[int] | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Permute the axes. Axis `i` of `Y` is axis `axes[i]` of `X`."""

def NCHW2NHWC(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Move the channels from axis 1 to the last axis."""

def NHWC2NCHW(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Move the channels from the last axis to axis 1."""

def ChannelShuffle(X: Any, /, *, group: int = 1, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Interleave the channels of `group` equal groups."""

def ChannelShuffleGradient(dY: Any, /, *, group: int = 1, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Undo ChannelShuffle."""

def Reshape(X: Any, /, *, shape: _Size | Sequence[_Size], allowzero: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The same elements, in C order, under another shape."""

def Expand(X: Any, /, *, shape: _Size | Sequence[_Size], out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Broadcast `X` against `shape`, by NumPy's rule."""

def Tile(X: Any, /, *, repeats: _Size | Sequence[_Size], out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Repeat `X` along each axis, as `np.tile` does."""

def Trilu(X: Any, k: Any = None, /, *, upper: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Keep the upper or the lower triangle of each matrix, and put 0 elsewhere."""

def BitCast(X: Any, /, *, to: DTypeLike, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The same bits, as another dtype of the same width."""

def Assert(X: Any, condition: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X`, but a run is refused unless `condition` holds everywhere."""

def Range(start: Any, step: Any, /, *, length: _Size, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The numbers `start + i * step`, for each `i` below `length`."""

def AsSize(X: Any, /, *, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """An empty tensor whose last size is the value of `X`. `of.as_size` gives that size."""

def Concat(*Xs: Any, axis: int, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Join tensors along an axis."""

def Split(X: Any, /, *, axis: int = 0, split: _Size | Sequence[_Size] | None = None, num_outputs: int | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, ...]:
    """Cut `X` along an axis, into the sizes `split` or into `num_outputs` parts. It always gives a tuple."""

def Slice(X: Any, /, *, starts: _Size | Sequence[_Size], ends: _Size | Sequence[_Size], axes: int | Sequence[int] | None = None, steps: int | Sequence[int] | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Take `starts[i]:ends[i]:steps[i]` along `axes[i]`. Bounds are clamped; negative ones count from the end."""

def SliceGradient(dY: Any, like: Any, /, *, starts: _Size | Sequence[_Size], ends: _Size | Sequence[_Size], axes: int | Sequence[int] | None = None, steps: int | Sequence[int] | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Zeros in the shape of `like`, with `dY` where Slice would read."""

def Pad(X: Any, /, *, pads: _Size | Sequence[_Size], mode: Literal['constant', 'reflect', 'edge', 'wrap'] | str = 'constant', value: float = 0.0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Grow each axis at its ends. A negative pad crops, before any growing."""

def PadGradient(dY: Any, like: Any, /, *, pads: _Size | Sequence[_Size], mode: Literal['constant', 'reflect', 'edge', 'wrap'] | str = 'constant', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Add each element of `dY` where Pad would read it."""

def Gather(X: Any, indices: Any, /, *, axis: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Pick along an axis, as `np.take` does. Negative indices count from the end."""

def GatherGradient(dY: Any, indices: Any, like: Any, /, *, axis: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Zeros in the shape of `like`, with `dY` added where Gather would read."""

def GatherElements(X: Any, indices: Any, /, *, axis: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Pick one element along an axis for each of `indices`, as `np.take_along_axis` and PyTorch's `gather` do."""

def GatherND(X: Any, indices: Any, /, *, batch_dims: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Pick the slice of `X` that each row of `indices` is the coordinates of."""

def ScatterElements(X: Any, indices: Any, updates: Any, /, *, axis: int = 0, reduction: Literal['none', 'add', 'mul', 'max', 'min', 'mean'] | str = 'none', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """A copy of `X` with each of `updates` put where GatherElements would read it."""

def ScatterND(X: Any, indices: Any, updates: Any, /, *, reduction: Literal['none', 'add', 'mul', 'max', 'min', 'mean'] | str = 'none', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """A copy of `X` with each slice of `updates` put where GatherND would read it."""

def NonZero(X: Any, /, *, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The coordinates of the elements that are not 0, one in each column, in row-major order."""

def Compress(X: Any, condition: Any, /, *, axis: int | None = None, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The slices along an axis where `condition` holds. Those past its end are dropped."""

def Unique(X: Any, /, *, axis: int | None = None, sorted: bool = True, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any, Any, Any]:
    """The distinct slices along an axis. NaNs are equal to each other, and sort last."""

def UniqueRows(X: Any, /, *, sorted: bool = True, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any, Any]:
    """Unique's last three outputs for the rows of a matrix. NaNs are equal to each other, and sort last."""

def TopK(X: Any, /, *, k: _Size, axis: int = -1, largest: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any]:
    """The `k` largest or smallest along an axis, best first. Ties go to the lower index, and NaN counts as largest."""

def Sort(X: Any, /, *, axis: int = -1, descending: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any]:
    """The elements in order along an axis, and where each was. Ties keep their order, and NaN counts as largest."""

def NonMaxSuppression(boxes: Any, scores: Any, most: Any = None, iou_threshold: Any = None, score_threshold: Any = None, /, *, center_point_box: bool = False, K: _Size | None = None, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """For each image and class, keep boxes by falling score, except those that overlap a kept one too much."""

def Im2Col(X: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Every window of `X` as a column. A column is `(C, *k)` in NCHW and `(*k, C)` in NHWC. Padding reads 0."""

def Col2Im(col: Any, like: Any = None, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, size: _Size | Sequence[_Size] | None = None, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Add every column back into its window, and drop the padding. The adjoint of Im2Col."""

def Conv(X: Any, W: Any, b: Any = None, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Convolution (strictly, cross-correlation) over any number of spatial axes."""

def ConvInputGradient(dY: Any, W: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, size: _Size | Sequence[_Size], group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The gradient of Conv for its input."""

def ConvWeightGradient(dY: Any, X: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The gradient of Conv for its weights."""

def ConvTranspose(X: Any, W: Any, b: Any = None, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', output_padding: int | Sequence[int] = 0, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Transposed convolution, the adjoint of Conv plus a bias."""

def MaxPool(X: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, ceil_mode: bool = False, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The largest value of each window. NaN wins, padding never does, and a window of only padding gives -inf."""

def MaxPoolGradient(dY: Any, X: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, ceil_mode: bool = False, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Add each `dY` at the first largest value of its window in `X`, or at its first NaN."""

def AveragePool(X: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, ceil_mode: bool = False, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', count_include_pad: bool = False, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The mean of each window. Overhang is never counted, and a window with nothing to count gives 0."""

def AveragePoolGradient(dY: Any, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, size: _Size | Sequence[_Size], ceil_mode: bool = False, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', count_include_pad: bool = False, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The adjoint of AveragePool."""

def GlobalMaxPool(X: Any, /, *, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The largest value of each channel, keeping the spatial axes at size 1."""

def GlobalAveragePool(X: Any, /, *, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The mean of each channel, keeping the spatial axes at size 1."""

def AffineGrid(theta: Any, /, *, size: _Size | Sequence[_Size], align_corners: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sampling grid of affine maps `theta`, for GridSample. Its last axis is x first."""

def AffineGridGradient(dgrid: Any, /, *, align_corners: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The adjoint of AffineGrid."""

def GridSample(X: Any, grid: Any, /, *, mode: Literal['linear', 'nearest', 'cubic'] | str = 'linear', padding_mode: Literal['zeros', 'border', 'reflection'] | str = 'zeros', align_corners: bool = False, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Read `X` at the points of `grid`, whose coordinates run from -1 to 1, x first."""

def GridSampleGradient(dY: Any, X: Any, grid: Any, /, *, mode: Literal['linear', 'nearest', 'cubic'] | str = 'linear', padding_mode: Literal['zeros', 'border', 'reflection'] | str = 'zeros', align_corners: bool = False, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any]:
    """The gradients of GridSample. Only those that are used are computed."""

def Resize(X: Any, /, *, sizes: _Size | Sequence[_Size] | None = None, scales: float | Sequence[float] | None = None, mode: Literal['nearest', 'linear', 'cubic'] | str = 'nearest', coordinate_transformation_mode: Literal['half_pixel', 'half_pixel_symmetric', 'pytorch_half_pixel', 'align_corners', 'asymmetric', 'tf_half_pixel_for_nn', 'tf_crop_and_resize'] | str = 'half_pixel', nearest_mode: Literal['round_prefer_floor', 'round_prefer_ceil', 'floor', 'ceil'] | str = 'round_prefer_floor', cubic_coeff_a: float = -0.75, antialias: bool = False, exclude_outside: bool = False, roi: float | Sequence[float] | None = None, extrapolation_value: float = 0.0, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Resample the spatial axes, by ONNX's rules. Give `sizes` or `scales`."""

def ResizeGradient(dY: Any, like: Any, /, *, sizes: _Size | Sequence[_Size] | None = None, scales: float | Sequence[float] | None = None, mode: Literal['nearest', 'linear', 'cubic'] | str = 'nearest', coordinate_transformation_mode: Literal['half_pixel', 'half_pixel_symmetric', 'pytorch_half_pixel', 'align_corners', 'asymmetric', 'tf_half_pixel_for_nn', 'tf_crop_and_resize'] | str = 'half_pixel', nearest_mode: Literal['round_prefer_floor', 'round_prefer_ceil', 'floor', 'ceil'] | str = 'round_prefer_floor', cubic_coeff_a: float = -0.75, antialias: bool = False, exclude_outside: bool = False, roi: float | Sequence[float] | None = None, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The adjoint of Resize."""

def DepthToSpace(X: Any, /, *, blocksize: int, mode: Literal['DCR', 'CRD'] | str = 'DCR', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Spread channels over square blocks of pixels."""

def SpaceToDepth(X: Any, /, *, blocksize: int, mode: Literal['DCR', 'CRD'] | str = 'DCR', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Gather square blocks of pixels into channels. The inverse of DepthToSpace."""

def MatMul(A: Any, B: Any, /, *, transpose_a: bool = False, transpose_b: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The matrix product, by NumPy's rules for vectors and for broadcasting batches."""

def FC(X: Any, W: Any, b: Any = None, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """A fully connected layer on the last axis, `X @ W.T + b`."""

def Attention(Q: Any, K: Any, V: Any, mask: Any = None, /, *, scale: float | None = None, is_causal: bool = False, past: _Size = 0, q_num_heads: int | None = None, kv_num_heads: int | None = None, zero_rows: Literal['masked', 'undefined', 'none'] | str = 'masked', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`Softmax(scale * Q @ K.T + mask) @ V` for each head, in memory that is linear in the lengths. Each of `Q`, `K` and `V` is `[batch, heads, length, features]`, or `[batch, length, heads * features]`, and `Y` is laid out as `Q` is. With fewer heads in `K` and `V`, each serves a group of neighbouring heads of `Q`."""

def Einsum(*Xs: Any, equation: str, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Sums of products in Einstein's notation, as `np.einsum` has it. It runs as matrix products, smallest result first."""

def ReduceSum(X: Any, /, *, axes: int | Sequence[int] | None = None, keepdims: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sum over `axes`."""

def ReduceMean(X: Any, /, *, axes: int | Sequence[int] | None = None, keepdims: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The mean over `axes`. That of nothing is NaN."""

def ReduceMax(X: Any, /, *, axes: int | Sequence[int] | None = None, keepdims: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The largest value over `axes`. NaN wins, and that of nothing is the lowest value. Ties share the gradient."""

def ReduceMin(X: Any, /, *, axes: int | Sequence[int] | None = None, keepdims: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The smallest value over `axes`. NaN wins, and that of nothing is the highest value. Ties share the gradient."""

def ReduceProd(X: Any, /, *, axes: int | Sequence[int] | None = None, keepdims: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The product over `axes`."""

def ArgMax(X: Any, /, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The index of the largest value along an axis, or of a NaN."""

def ArgMin(X: Any, /, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The index of the smallest value along an axis, or of a NaN."""

def CumSum(X: Any, /, *, axis: int = 0, exclusive: bool = False, reverse: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The running sum along an axis, also known as a prefix sum."""

def CumProd(X: Any, /, *, axis: int = 0, exclusive: bool = False, reverse: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The running product along an axis."""

def SumTo(X: Any, like: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Undo a broadcast, by summing `X` down to the shape of `like`."""

def ChannelSum(X: Any, /, *, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sum over every axis but the channels."""

def Softmax(X: Any, /, *, axis: int = -1, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`exp(X)`, scaled to sum to 1 along one axis."""

def LogSoftmax(X: Any, /, *, axis: int = -1, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The logarithm of Softmax, without its underflow."""

def SoftmaxWithLoss(logits: Any, labels: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any]:
    """The class probabilities, and their mean cross-entropy with `labels`."""

def OneHotLike(like: Any, labels: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """1 at each row's label and 0 elsewhere, in the shape and dtype of `like`."""

def SpatialBN(X: Any, scale: Any, bias: Any, mean: Any, var: Any, /, *, epsilon: float = 1e-05, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Batch normalisation with given statistics, `(X - mean) / sqrt(var + epsilon) * scale + bias` per channel."""

def SpatialBNTrain(X: Any, scale: Any, bias: Any, mean: Any, var: Any, /, *, epsilon: float = 1e-05, momentum: float = 0.9, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> tuple[Any, Any, Any]:
    """Batch normalisation with the batch's own mean and population variance. `new_mean` is `momentum * mean + (1 - momentum) * batch mean`, and `new_var` likewise; pass them to `net.update`."""

def LayerNormalization(X: Any, scale: Any, bias: Any = None, /, *, axis: int = -1, epsilon: float = 1e-05, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Bring `X` to mean 0 and variance 1 over all axes from `axis` on; then scale and shift it, with broadcasting."""

def RMSNormalization(X: Any, scale: Any, /, *, axis: int = -1, epsilon: float = 1e-05, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Divide `X` by its root mean square over all axes from `axis` on; then scale it, with broadcasting."""

def InstanceNormalization(X: Any, scale: Any, bias: Any, /, *, epsilon: float = 1e-05, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Bring each channel of each sample to mean 0 and variance 1; then scale and shift it."""

def LRN(X: Any, /, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0, order: Literal['NCHW', 'NHWC'] | str = 'NCHW', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Local response normalisation, `X / (bias + alpha / size * sum of X² over size channels) ** beta`."""

def RandomUniform(key: Any = None, /, *, shape: _Size | Sequence[_Size], seed: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Floats in [0, 1), each a hash of `seed`, `key` and the element's index, and the same on every device."""

def Dropout(X: Any, key: Any = None, /, *, ratio: float = 0.5, seed: int = 0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Zero each element with probability `ratio`, and scale the rest to keep the mean."""

def Add(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A + B`."""

def Sub(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A - B`."""

def Mul(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A * B`."""

def Div(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A / B`. Integers truncate toward 0, and give 0 for a divisor of 0."""

def Pow(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A ** B`."""

def Mod(A: Any, B: Any, /, *, fmod: bool = False, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The remainder of `A / B`, with the sign of `B`. Integers give 0 for a divisor of 0."""

def Max(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The larger of `A` and `B`; NaN wins. At a tie the gradient goes to `A`."""

def Min(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The smaller of `A` and `B`; NaN wins. At a tie the gradient goes to `A`."""

def Sum(*Xs: Any, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sum of any number of tensors."""

def Neg(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`-X`."""

def Abs(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The absolute value."""

def Exp(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`e ** X`."""

def Expm1(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`e ** X - 1`, accurate near 0."""

def Log(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The natural logarithm."""

def Log1p(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`log(1 + X)`, accurate near 0."""

def Sqrt(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The square root."""

def Sin(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sine."""

def Cos(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The cosine."""

def Tan(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The tangent."""

def Asin(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse sine."""

def Acos(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse cosine."""

def Atan(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse tangent."""

def Sinh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The hyperbolic sine."""

def Cosh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The hyperbolic cosine."""

def Asinh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse hyperbolic sine."""

def Acosh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse hyperbolic cosine."""

def Atanh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The inverse hyperbolic tangent."""

def Erf(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The error function."""

def Floor(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Round down."""

def Ceil(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Round up."""

def Sign(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """-1, 0 or 1. NaN stays NaN."""

def Round(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Round to the nearest integer, and halves to even."""

def Less(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A < B`."""

def LessOrEqual(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A <= B`."""

def Equal(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A == B`."""

def And(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Both conditions."""

def Or(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Either condition."""

def Xor(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Exactly one of two conditions."""

def Not(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The opposite condition."""

def IsNaN(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Whether `X` is not a number."""

def IsInf(X: Any, /, *, detect_negative: bool = True, detect_positive: bool = True, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Whether `X` is infinite."""

def BitwiseAnd(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A & B`."""

def BitwiseOr(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The bits that `A` or `B` has."""

def BitwiseXor(A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A ^ B`."""

def BitwiseNot(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`~X`."""

def BitShift(A: Any, B: Any, /, *, direction: Literal['LEFT', 'RIGHT'] | str, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A << B` or `A >> B`. A negative count, or one of the dtype's width or more, moves every bit out."""

def Where(condition: Any, A: Any, B: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A` where `condition` holds, and `B` elsewhere."""

def Cast(X: Any, /, *, to: DTypeLike, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Convert to another dtype. A float is truncated to an integer and saturates; NaN gives 0."""

def Relu(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`max(X, 0)`."""

def ReluGradient(dY: Any, Y: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`dY`, but 0 where `Y <= 0`."""

def LeakyRelu(X: Any, /, *, alpha: float = 0.01, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X`, or `alpha * X` where it is not above 0."""

def PRelu(X: Any, slope: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X`, or `slope * X` where it is not above 0."""

def Clip(X: Any, min: Any = None, max: Any = None, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Limit `X` to the range from `min` to `max`. If they cross, `max` wins."""

def Sigmoid(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`1 / (1 + e ** -X)`."""

def Tanh(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The hyperbolic tangent."""

def Softplus(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`log(1 + e ** X)`, without overflow."""

def HardSwish(X: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X * clip(X / 6 + 0.5, 0, 1)`. The gradient is 0 at -3 and 1 at 3."""

def Swish(X: Any, /, *, alpha: float = 1.0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X * Sigmoid(alpha * X)`, also called SiLU."""

def Elu(X: Any, /, *, alpha: float = 1.0, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X`, or `alpha * (e ** X - 1)` where it is not above 0."""

def HardSigmoid(X: Any, /, *, alpha: float = 0.2, beta: float = 0.5, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`clip(alpha * X + beta, 0, 1)`. The gradient is 0 at both knees."""

def Gelu(X: Any, /, *, approximate: Literal['none', 'tanh'] | str = 'none', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`X` times the normal distribution function of `X`."""

def Allreduce(X: Any, /, *, comm: str = 'world', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The sum of `X` over the ranks, on every rank."""

def Broadcast(X: Any, /, *, root: int = 0, comm: str = 'world', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """The `X` of the rank `root`, on every rank."""

def RankLike(like: Any, /, *, comm: str = 'world', out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """This process's rank, in the shape and dtype of `like`."""

def QuantizeLinear(x: Any, y_scale: Any, y_zero_point: Any = None, /, *, axis: int = 1, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`round(x / y_scale) + y_zero_point`, with halves to even, saturated. Without a zero point it gives uint8."""

def DequantizeLinear(x: Any, x_scale: Any, x_zero_point: Any = None, /, *, axis: int = 1, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`(x - x_zero_point) * x_scale`."""

def ConvInteger(x: Any, w: Any, x_zero_point: Any = None, w_zero_point: Any = None, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """Conv of `x - x_zero_point` and `w - w_zero_point`, exactly. `w` may have a zero point for each filter."""

def QLinearConv(x: Any, x_scale: Any, x_zero_point: Any, w: Any, w_scale: Any, w_zero_point: Any, y_scale: Any, y_zero_point: Any, b: Any = None, /, *, kernel: _Size | Sequence[_Size] | None = None, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1, pad: int | Sequence[int] = 0, group: int = 1, auto_pad: Literal['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER'] | str = 'NOTSET', order: Literal['NCHW', 'NHWC'] | str = 'NCHW', kernels: int | Sequence[int] = ..., kernel_h: int = ..., kernel_w: int = ..., strides: int | Sequence[int] = ..., stride_h: int = ..., stride_w: int = ..., dilations: int | Sequence[int] = ..., dilation_h: int = ..., dilation_w: int = ..., pads: int | Sequence[int] = ..., pad_t: int = ..., pad_l: int = ..., pad_b: int = ..., pad_r: int = ..., out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """ConvInteger plus `b`, requantized. `w` may have a scale and a zero point for each filter."""

def MatMulInteger(a: Any, b: Any, a_zero_point: Any = None, b_zero_point: Any = None, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """MatMul of `a - a_zero_point` and `b - b_zero_point`, exactly. Those may be per row of `a` and per column of `b`."""

def QLinearMatMul(a: Any, a_scale: Any, a_zero_point: Any, b: Any, b_scale: Any, b_zero_point: Any, y_scale: Any, y_zero_point: Any, /, *, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """MatMulInteger, requantized. Scales and zero points may be per row of `a` and per column of `b`."""

def MatMulNBits(A: Any, B: Any, scales: Any, zero_points: Any = None, bias: Any = None, /, *, bits: int = 4, block_size: int, out: Any = None, name: _Name = None, stream: Any = None) -> Any:
    """`A @ W.T + bias`, where `W` is `(code - zero_point) * scale` and is never held as floats. Each row of `W` is divided into blocks of `block_size` codes, and each block has a scale and a zero point."""
