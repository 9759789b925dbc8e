# Every built-in op, by family. docs/schemas.md explains the fields.

# ---- Data movement ----

Identity:
  doc: A copy of `X`.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  linear: true
  gradient: {X: dY}

StopGradient:
  doc: The value of `X`, through which no gradient flows; also known as `detach`. In a compiled net it costs nothing.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  view: true
  gradient: none

Transpose:
  doc: Permute the axes. Axis `i` of `Y` is axis `axes[i]` of `X`.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: T}
  attrs:
    axes: {type: axes, default: reversed, doc: A permutation; negative axes count from the end.}
  require:
    - len(axes) == len(S)
  linear: true

NCHW2NHWC:
  doc: Move the channels from axis 1 to the last axis.
  types: {T: any}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, *S, C]"}
  linear: true
  gradient: {X: NHWC2NCHW(dY)}

NHWC2NCHW:
  doc: Move the channels from the last axis to axis 1.
  types: {T: any}
  inputs: {X: "T[N, *S, C]"}
  outputs: {Y: "T[N, C, *S]"}
  linear: true
  gradient: {X: NCHW2NHWC(dY)}

ChannelShuffle:
  doc: Interleave the channels of `group` equal groups.
  types: {T: any}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs: &shuffle
    group: {type: int, default: 1, min: 1, doc: Number of groups.}
  require:
    - C % group == 0
  linear: true
  gradient: {X: ChannelShuffleGradient(dY)}

ChannelShuffleGradient:
  doc: Undo ChannelShuffle.
  types: {T: any}
  inputs: {dY: "T[N, C, *S]"}
  outputs: {dX: "T[N, C, *S]"}
  ordered: [dY, dX]
  attrs: *shuffle
  require:
    - C % group == 0
  linear: true
  gradient: {dY: ChannelShuffle(ddX)}

Reshape:
  doc: The same elements, in C order, under another shape.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: T}
  attrs:
    shape: {type: sizes, min: -1, doc: "0 copies the size of `X` on that axis, and one -1 takes the rest."}
    allowzero: {type: bool, default: false, doc: Read 0 as a size of 0. A symbolic size is always itself.}
  view: true
  linear: true
  gradient: {X: "Reshape(dY, shape=S, allowzero=True)"}

Expand:
  doc: Broadcast `X` against `shape`, by NumPy's rule.
  types: {T: any}
  inputs: {X: T}
  outputs: {Y: T}
  attrs:
    shape: {type: sizes, min: 0}
  linear: true
  gradient: {X: "SumTo(dY, X)"}

Tile:
  doc: Repeat `X` along each axis, as `np.tile` does.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*(S * repeats)]"}
  attrs:
    repeats: {type: sizes, min: 0, of: X, doc: A count for each axis.}
  require: len(repeats) == len(S)
  linear: true

Trilu:
  doc: Keep the upper or the lower triangle of each matrix, and put 0 elsewhere.
  types: {T: [number, bool, half]}
  inputs:
    X: T[*B, H, W]
    k: {type: "int64[]", optional: true, domain: {min: -4, max: 4}, doc: How far the diagonal is moved to the right.}
  outputs: {Y: "T[*B, H, W]"}
  attrs:
    upper: {type: bool, default: true}
  linear: [X]

BitCast:
  doc: The same bits, as another dtype of the same width.
  types: {T: [number, bool, half]}
  inputs: {X: "T[*S]"}
  outputs: {Y: to}
  attrs:
    to:
      type: dtype
      choices: [float32, float64, float16, bfloat16, int8, int16, int32, int64, uint8, uint16, uint32, uint64]
  gradient: none

Assert:
  doc: "`X`, but a run is refused unless `condition` holds everywhere."
  types: {T: any}
  inputs:
    X: T[*S]
    condition: {type: "bool[*C]", values: {min: 1}}
  outputs: {Y: "T[*S]"}
  linear: [X]
  gradient: {X: dY}

Range:
  doc: The numbers `start + i * step`, for each `i` below `length`.
  types: {T: [number, half]}
  inputs: {start: "T[]", step: "T[]"}
  outputs: {Y: "T[length]"}
  attrs:
    length: {type: size, min: 0}
  linear: true

AsSize:
  doc: An empty tensor whose last size is the value of `X`. `of.as_size` gives that size.
  types: {I: [int64, int32]}
  inputs:
    X: {type: "I[]", values: {min: 0, max: 281474976710656}, domain: {below: 100}}
  outputs: {Y: "bool[0, K]"}
  require: K <= 281474976710656
  gradient: none

Concat:
  doc: Join tensors along an axis.
  types: {T: any}
  inputs:
    Xs: {type: T, variadic: true}
  outputs: {Y: T}
  attrs:
    axis: {type: axis}
  linear: true
  any_axis_order: true

Split:
  doc: Cut `X` along an axis, into the sizes `split` or into `num_outputs` parts. It always gives a tuple.
  types: {T: any}
  inputs: {X: T}
  outputs:
    Ys: {type: T, variadic: true}
  attrs:
    axis: {type: axis, default: 0}
    split: {type: sizes, min: 0, optional: true}
    num_outputs: {type: int, min: 1, max: 100000, optional: true, doc: The last part may be smaller.}
  linear: true

Slice:
  doc: Take `starts[i]:ends[i]:steps[i]` along `axes[i]`. Bounds are clamped; negative ones count from the end.
  types: {T: any}
  inputs: {X: T}
  outputs: {Y: T}
  attrs: &slice
    starts: {type: sizes}
    ends: {type: sizes}
    axes: {type: axes, optional: true, doc: The first ones by default.}
    steps: {type: ints, optional: true, doc: 1 by default.}
  linear: true
  gradient: {X: "SliceGradient(dY, X)"}
  any_axis_order: true

SliceGradient:
  doc: Zeros in the shape of `like`, with `dY` where Slice would read.
  types: {T: any}
  inputs:
    dY: T
    like: {type: "T[*S]", shape_only: true}
  outputs: {dX: "T[*S]"}
  attrs:
    <<: *slice
    axes: {type: axes, optional: true, of: like, doc: The first ones by default.}
  linear: true
  gradient: {dY: Slice(ddX)}
  any_axis_order: true

Pad:
  doc: Grow each axis at its ends. A negative pad crops, before any growing.
  types: {T: any}
  inputs: {X: T}
  outputs: {Y: T}
  attrs:
    pads: {type: sizes, of: X, doc: "All begins and then all ends, for every axis."}
    mode: &pad_mode {type: str, default: constant, choices: [constant, reflect, edge, wrap]}
    value: {type: float, default: 0, doc: What `constant` fills with.}
  gradient: {X: "PadGradient(dY, X)"}
  any_axis_order: true

PadGradient:
  doc: Add each element of `dY` where Pad would read it.
  types: {T: [float, half]}
  inputs:
    dY: T
    like: {type: "T[*S]", shape_only: true}
  outputs: {dX: "T[*S]"}
  attrs:
    pads: {type: sizes, doc: Those of Pad.}
    mode: *pad_mode
  linear: true
  gradient: {dY: Pad(ddX)}

Gather:
  doc: Pick along an axis, as `np.take` does. Negative indices count from the end.
  types: {T: any, I: [int64, int32]}
  inputs:
    X: T[*S]
    indices: {type: I, values: {min: "-S[axis]", below: "S[axis]"}}
  outputs: {Y: T}
  attrs:
    axis: {type: axis, default: 0}
  linear: [X]
  gradient: {X: "GatherGradient(dY, indices, X)"}

GatherGradient:
  doc: Zeros in the shape of `like`, with `dY` added where Gather would read.
  types: {T: [float, half], I: [int64, int32]}
  inputs:
    dY: T
    indices: {type: I, values: {min: "-S[axis]", below: "S[axis]"}}
    like: {type: "T[*S]", shape_only: true}
  outputs: {dX: "T[*S]"}
  attrs:
    axis: {type: axis, default: 0, of: like}
  linear: [dY]
  gradient: {dY: "Gather(ddX, indices)"}

# ---- Gathering and scattering. Negative indices count from the end. ----

GatherElements:
  doc: Pick one element along an axis for each of `indices`, as `np.take_along_axis` and PyTorch's `gather` do.
  types: {T: any, I: [int64, int32]}
  inputs:
    X: T[*S]
    indices: &elements
      type: I[*O]
      values: {min: "-S[axis]", below: "S[axis]"}
      doc: On the other axes it may be smaller than `X`.
  outputs: {Y: "T[*O]"}
  attrs:
    axis: {type: axis, default: 0}
  linear: [X]

GatherND:
  doc: Pick the slice of `X` that each row of `indices` is the coordinates of.
  types: {T: any, I: [int64, int32]}
  inputs: {X: T, indices: I}
  outputs: {Y: T}
  attrs:
    batch_dims: {type: int, default: 0, min: 0, doc: The number of leading axes that both inputs share.}
  linear: [X]

ScatterElements:
  doc: A copy of `X` with each of `updates` put where GatherElements would read it.
  types: {T: [number, bool, half], I: [int64, int32]}
  inputs:
    X: T[*S]
    indices: *elements
    updates: T[*O]
  outputs: {Y: "T[*S]"}
  attrs:
    axis: {type: axis, default: 0}
    reduction: &scatter_reduction
      type: str
      default: none
      choices: [none, add, mul, max, min, mean]
      doc: >-
        How an element of `X` and its updates combine. With `none` the last update wins. A mean of integers rounds
        down. `mul` compares every update with every place along the axis.

ScatterND:
  doc: A copy of `X` with each slice of `updates` put where GatherND would read it.
  types: {T: [number, bool, half], I: [int64, int32]}
  inputs: {X: "T[*S]", indices: I, updates: T}
  outputs: {Y: "T[*S]"}
  attrs:
    reduction: *scatter_reduction

# ---- Selecting. All but TopK and Sort decide a size, K, from their data. ----

NonZero:
  doc: The coordinates of the elements that are not 0, one in each column, in row-major order.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: "int64[len(S), K]"}
  require: K <= prod(S)
  gradient: none

Compress:
  doc: The slices along an axis where `condition` holds. Those past its end are dropped.
  types: {T: any}
  inputs: {X: T, condition: "bool[L]"}
  outputs: {Y: T}
  attrs:
    axis: &axis_or_flat {type: axis, optional: true, doc: "Without it, `X` is flattened."}
  require: K <= L
  linear: [X]

Unique:
  doc: The distinct slices along an axis. NaNs are equal to each other, and sort last.
  types: {T: [number, half]}
  inputs: {X: "T[*S]"}
  outputs:
    Y: T
    indices: {type: int64, doc: Where each first occurs in `X`.}
    inverse: {type: int64, doc: Where each slice of `X` is in `Y`.}
    counts: {type: int64, doc: How often each occurs.}
  attrs:
    axis: *axis_or_flat
    sorted: &sorted {type: bool, default: true, doc: "Ascending, or else in the order of first occurrence."}
  require: K <= max(prod(S), 1)

UniqueRows:
  doc: Unique's last three outputs for the rows of a matrix. NaNs are equal to each other, and sort last.
  types: {T: [number, half]}
  inputs: {X: "T[R, W]"}
  outputs: {indices: "int64[K]", inverse: "int64[R]", counts: "int64[K]"}
  attrs:
    sorted: *sorted
  require: K <= R
  gradient: none

TopK:
  doc: The `k` largest or smallest along an axis, best first. Ties go to the lower index, and NaN counts as largest.
  types: {T: [number, half]}
  inputs: {X: "T[*S]"}
  outputs: {values: T, indices: int64}
  attrs:
    k: {type: size, min: 0}
    axis: {type: axis, default: -1}
    largest: {type: bool, default: true}
  require: k <= S[axis]

Sort:
  doc: The elements in order along an axis, and where each was. Ties keep their order, and NaN counts as largest.
  types: {T: [number, half]}
  inputs: {X: "T[*S]"}
  outputs: {values: "T[*S]", indices: "int64[*S]"}
  attrs:
    axis: {type: axis, default: -1}
    descending: {type: bool, default: false}

NonMaxSuppression:
  doc: For each image and class, keep boxes by falling score, except those that overlap a kept one too much.
  types: {T: [float, half]}
  inputs:
    boxes: {type: "T[N, R, 4]", doc: "Two opposite corners, `(y, x, y, x)`."}
    scores: {type: "T[N, C, R]", doc: They rank as in TopK.}
    most:
      type: int64[]
      optional: true
      domain: {min: -1, max: 12}
      doc: For each image and class. Without it none is kept, as in ONNX.
    iou_threshold:
      type: T[]
      optional: true
      values: {min: 0, max: 1}
      doc: The largest intersection over union that is allowed, 0 by default.
    score_threshold: {type: "T[]", optional: true, doc: Only a score above it counts.}
  outputs:
    selected: {type: "int64[K, 3]", doc: "The image, the class and the box."}
  attrs:
    center_point_box: {type: bool, default: false, doc: "Boxes are `(x, y, width, height)`, around their centres."}
  require: K <= N * C * R
  gradient: none

# ---- Windows ----

Im2Col:
  doc: Every window of `X` as a column. A column is `(C, *k)` in NCHW and `(*k, C)` in NHWC. Padding reads 0.
  types: {T: any}
  inputs: {X: "T[N, C, *S]"}
  outputs: {col: "T[N, C * prod(K), *O]"}
  ordered: [X, col]
  order_changes_meaning: true
  window: {input: S, kernel: K, output: O}
  linear: true
  gradient: {X: "Col2Im(dcol, X)"}

Col2Im:
  doc: Add every column back into its window, and drop the padding. The adjoint of Im2Col.
  types: {T: [float, half], U: any}
  inputs:
    col: T[N, rows, *O]
    like: {type: "U[N, rows // prod(K), *S]", shape_only: true, optional: true, doc: Gives the result's shape.}
  outputs: {X: "T[N, rows // prod(K), *S]"}
  ordered: [col, like, X]
  order_changes_meaning: true
  window: {input: S, kernel: K, output: O}
  attrs:
    size: {type: sizes, min: 0, optional: true, binds: "*S", doc: "The spatial sizes, in place of `like`."}
  require:
    - rows % prod(K) == 0
  linear: true
  gradient: {col: Im2Col(dX)}

Conv:
  doc: Convolution (strictly, cross-correlation) over any number of spatial axes.
  types: {T: [float, half]}
  inputs:
    X: T[N, C, *S]
    W: T[M, C // group, *K]
    b: {type: "T[M]", optional: true}
  outputs: {Y: "T[N, M, *O]"}
  ordered: [X, W, Y]
  window: {input: S, kernel: K, output: O}
  attrs:
    group: &group {type: int, default: 1, min: 1, doc: Number of groups of channels that do not mix.}
    auto_pad: &auto_pad
      type: str
      default: NOTSET
      choices: [NOTSET, VALID, SAME_UPPER, SAME_LOWER]
      doc: SAME pads so that the output is the input over the stride, rounded up.
  require: &groups_divide
    - C % group == 0
    - M % group == 0
  flops: &conv_flops 2 * N * M * prod(O) * (C // group) * prod(K)
  gradient:
    X: ConvInputGradient(dY, W, size=S)
    W: ConvWeightGradient(dY, X)
    b: ChannelSum(dY)
  affine: {weights: W, bias: b}

ConvInputGradient:
  doc: The gradient of Conv for its input.
  types: {T: [float, half]}
  inputs:
    dY: T[N, M, *O]
    W: T[M, group_channels, *K]
  outputs: {dX: "T[N, group_channels * group, *S]"}
  ordered: [dY, W, dX]
  window: {input: S, kernel: K, output: O}
  attrs:
    size: {type: sizes, min: 0, binds: "*S", doc: The spatial sizes of the input.}
    group: *group
    auto_pad: *auto_pad
  require:
    - M % group == 0
  flops: 2 * N * M * prod(O) * group_channels * prod(K)
  linear: [dY]
  gradient:
    dY: Conv(ddX, W)
    W: ConvWeightGradient(dY, ddX)

ConvWeightGradient:
  doc: The gradient of Conv for its weights.
  types: {T: [float, half]}
  inputs:
    dY: T[N, M, *O]
    X: T[N, C, *S]
  outputs: {dW: "T[M, C // group, *K]"}
  ordered: [dY, X, dW]
  window: {input: S, kernel: K, output: O}
  attrs: {group: *group, auto_pad: *auto_pad}
  require: *groups_divide
  flops: *conv_flops
  linear: [dY]
  gradient:
    dY: Conv(X, ddW)
    X: ConvInputGradient(dY, ddW, size=S)

ConvTranspose:
  doc: Transposed convolution, the adjoint of Conv plus a bias.
  types: {T: [float, half]}
  inputs:
    X: T[N, C, *S]
    W: T[C, group_channels, *K]
    b: {type: "T[group_channels * group]", optional: true}
  outputs: {Y: "T[N, group_channels * group, *O]"}
  ordered: [X, W, Y]
  window: {input: S, kernel: K, output: O, transposed: true}
  attrs:
    group: *group
    auto_pad: {<<: *auto_pad, doc: SAME pads so that the output is the input times the stride.}
    output_padding: {type: ints, default: 0, min: 0, doc: Added to the end of each spatial axis.}
  require:
    - C % group == 0
  flops: 2 * N * C * prod(S) * group_channels * prod(K)

MaxPool:
  doc: The largest value of each window. NaN wins, padding never does, and a window of only padding gives -inf.
  types: {T: [float, int8, uint8, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *O]"}
  ordered: [X, Y]
  window: {input: S, kernel: K, output: O}
  attrs: &max_pool
    ceil_mode: &ceil_mode {type: bool, default: false, doc: Keep a last window that overhangs the padded input.}
    auto_pad: *auto_pad
  flops: N * C * prod(O) * prod(K)
  gradient: {X: "MaxPoolGradient(dY, X)"}

MaxPoolGradient:
  doc: Add each `dY` at the first largest value of its window in `X`, or at its first NaN.
  types: {T: [float, half]}
  inputs:
    dY: T[N, C, *O]
    X: T[N, C, *S]
  outputs: {dX: "T[N, C, *S]"}
  ordered: [dY, X, dX]
  window: {input: S, kernel: K, output: O}
  attrs: *max_pool
  linear: [dY]

AveragePool:
  doc: The mean of each window. Overhang is never counted, and a window with nothing to count gives 0.
  types: {T: [float, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *O]"}
  ordered: [X, Y]
  window: {input: S, kernel: K, output: O}
  attrs:
    ceil_mode: *ceil_mode
    auto_pad: *auto_pad
    count_include_pad: &count_pad {type: bool, default: false, doc: Count the padding in the divisor.}
  flops: N * C * prod(O) * prod(K)
  linear: true
  gradient: {X: "AveragePoolGradient(dY, size=S)"}

AveragePoolGradient:
  doc: The adjoint of AveragePool.
  types: {T: [float, half]}
  inputs: {dY: "T[N, C, *O]"}
  outputs: {dX: "T[N, C, *S]"}
  ordered: [dY, dX]
  window: {input: S, kernel: K, output: O}
  attrs:
    size: {type: sizes, min: 0, binds: "*S", doc: The spatial sizes of the input.}
    ceil_mode: *ceil_mode
    auto_pad: *auto_pad
    count_include_pad: *count_pad
  linear: true
  gradient: {dY: AveragePool(ddX)}

GlobalMaxPool:
  doc: The largest value of each channel, keeping the spatial axes at size 1.
  types: {T: [float, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *(S * 0 + 1)]"}
  ordered: [X, Y]

GlobalAveragePool:
  doc: The mean of each channel, keeping the spatial axes at size 1.
  types: {T: [float, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *(S * 0 + 1)]"}
  ordered: [X, Y]
  linear: true

# ---- Sampling ----

AffineGrid:
  doc: The sampling grid of affine maps `theta`, for GridSample. Its last axis is x first.
  types: {T: [float, half]}
  inputs: {theta: "T[N, len(S), len(S) + 1]"}
  outputs: {grid: "T[N, *S, len(S)]"}
  attrs:
    size: {type: sizes, min: 0, binds: "N, C, *S", doc: "`(N, C, *S)`, channels first in both orders."}
    align_corners: &align_corners
      type: bool
      default: false
      doc: -1 and 1 are the centres of the corner pixels, and not their outer edges.
  require:
    - 2 <= len(S) <= 3
  linear: true
  gradient: {theta: AffineGridGradient(dgrid)}

AffineGridGradient:
  doc: The adjoint of AffineGrid.
  types: {T: [float, half]}
  inputs: {dgrid: "T[N, *S, len(S)]"}
  outputs: {dtheta: "T[N, len(S), len(S) + 1]"}
  attrs: {align_corners: *align_corners}
  require:
    - 2 <= len(S) <= 3
  linear: true
  gradient: {dgrid: "AffineGrid(ddtheta, size=(N, 1, *S))"}

GridSample:
  doc: Read `X` at the points of `grid`, whose coordinates run from -1 to 1, x first.
  types: {T: [float, half]}
  inputs:
    X: T[N, C, *S]
    grid: &grid {type: "T[N, *O, len(S)]", domain: {min: -1.4, max: 1.4}}
  outputs: {Y: "T[N, C, *O]"}
  ordered: [X, Y]
  attrs: &grid_sample
    mode: {type: str, default: linear, choices: [linear, nearest, cubic]}
    padding_mode: {type: str, default: zeros, choices: [zeros, border, reflection]}
    align_corners: *align_corners
  require: &grid_fits
    - 2 <= len(S) <= 3
    - len(O) == len(S)
    - mode != "cubic" or len(S) == 2
    - S >= 1
  linear: [X]
  gradient:
    X, grid: GridSampleGradient(dY, X, grid)

GridSampleGradient:
  doc: The gradients of GridSample. Only those that are used are computed.
  types: {T: [float, half]}
  inputs:
    dY: T[N, C, *O]
    X: T[N, C, *S]
    grid: *grid
  outputs:
    dX: {type: "T[N, C, *S]", optional: true}
    dgrid: {type: "T[N, *O, len(S)]", optional: true}
  ordered: [dY, X, dX]
  attrs: *grid_sample
  require: *grid_fits
  linear: [dY]

Resize:
  doc: Resample the spatial axes, by ONNX's rules. Give `sizes` or `scales`.
  types: {T: [number, bool, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: T}
  ordered: [X, Y]
  attrs:
    <<: &resize
      sizes: {type: sizes, min: 0, optional: true, doc: The spatial sizes of `Y`.}
      scales: {type: floats, optional: true, doc: "A factor for each spatial axis. Beside `sizes`, it only spaces the samples."}
      mode: {type: str, default: nearest, choices: [nearest, linear, cubic], doc: Only `nearest` takes integers.}
      coordinate_transformation_mode:
        type: str
        default: half_pixel
        choices:
          [half_pixel, half_pixel_symmetric, pytorch_half_pixel, align_corners, asymmetric, tf_half_pixel_for_nn,
           tf_crop_and_resize]
      nearest_mode: {type: str, default: round_prefer_floor, choices: [round_prefer_floor, round_prefer_ceil, floor, ceil]}
      cubic_coeff_a: {type: float, default: -0.75}
      antialias: {type: bool, default: false, doc: Widen the filter when shrinking.}
      exclude_outside: {type: bool, default: false, doc: "Drop the taps outside the image, in place of repeating its edge."}
      roi: {type: floats, optional: true, doc: "What `tf_crop_and_resize` crops: all starts and then all ends, from 0 to 1."}
    extrapolation_value: {type: float, default: 0, doc: What a crop gives outside the image.}
  gradient: {X: "ResizeGradient(dY, X)"}

ResizeGradient:
  doc: The adjoint of Resize.
  types: {T: [float, half]}
  inputs:
    dY: T[N, C, *O]
    like: {type: "T[N, C, *S]", shape_only: true}
  outputs: {dX: "T[N, C, *S]"}
  ordered: [dY, like, dX]
  attrs: *resize
  linear: true
  gradient: {dY: Resize(ddX)}

DepthToSpace:
  doc: Spread channels over square blocks of pixels.
  types: {T: any}
  inputs: {X: "T[N, C, H, W]"}
  outputs: {Y: "T[N, C // (blocksize * blocksize), H * blocksize, W * blocksize]"}
  ordered: [X, Y]
  attrs: &blocks
    blocksize: {type: int, min: 1, max: 1024}
    mode: {type: str, default: DCR, choices: [DCR, CRD], doc: "Channels are `(row, column, C)` or `(C, row, column)`."}
  require:
    - C % (blocksize * blocksize) == 0
  linear: true
  gradient: {X: SpaceToDepth(dY)}

SpaceToDepth:
  doc: Gather square blocks of pixels into channels. The inverse of DepthToSpace.
  types: {T: any}
  inputs: {X: "T[N, C, H, W]"}
  outputs: {Y: "T[N, C * blocksize * blocksize, H // blocksize, W // blocksize]"}
  ordered: [X, Y]
  attrs: *blocks
  require:
    - H % blocksize == 0
    - W % blocksize == 0
  linear: true
  gradient: {X: DepthToSpace(dY)}

# ---- Matrices ----

MatMul:
  doc: The matrix product, by NumPy's rules for vectors and for broadcasting batches.
  types: {T: [float, int32, int64, half]}
  inputs: {A: T, B: T}
  outputs: {Y: T}
  attrs:
    transpose_a: {type: bool, default: false, doc: Swap the last two axes of `A` first.}
    transpose_b: {type: bool, default: false, doc: Swap the last two axes of `B` first.}
  flops: 2 * prod(Y) * A[-1 - transpose_a]
  linear: [A]

FC:
  doc: A fully connected layer on the last axis, `X @ W.T + b`.
  types: {T: [float, half]}
  inputs:
    X: T[*B, K]
    W: T[M, K]
    b: {type: "T[M]", optional: true}
  outputs: {Y: "T[*B, M]"}
  flops: 2 * prod(B) * M * K
  affine: {weights: W, bias: b}

Attention:
  doc: >-
    `Softmax(scale * Q @ K.T + mask) @ V` for each head, in memory that is linear in the lengths. Each of `Q`, `K` and
    `V` is `[batch, heads, length, features]`, or `[batch, length, heads * features]`, and `Y` is laid out as `Q` is.
    With fewer heads in `K` and `V`, each serves a group of neighbouring heads of `Q`.
  types: {T: [float, half], M: [float, bool, half]}
  inputs:
    Q: T
    K: T
    V: T
    mask: {type: M, optional: true, doc: "It broadcasts to `[batch, heads, queries, keys]`. False stands for -inf."}
  outputs: {Y: T}
  attrs:
    scale: {type: float, optional: true, doc: One over the square root of the features of `Q` by default.}
    is_causal: {type: bool, default: false, doc: Query `i` sees only the keys up to `i + past`.}
    past: {type: size, default: 0, min: 0, doc: "How many of the keys come from a cache, before those of the queries."}
    q_num_heads: {type: int, min: 1, optional: true, doc: For a `Q` of rank 3.}
    kv_num_heads: {type: int, min: 1, optional: true, doc: For a `K` or a `V` of rank 3.}
    zero_rows:
      type: str
      default: masked
      choices: [masked, undefined, none]
      doc: Which queries give 0 in place of NaN. `masked` are those that see no key; `undefined` adds those with NaN weights.
  flops: 2 * K[-2] * (prod(Q) + prod(Y))

Einsum:
  doc: Sums of products in Einstein's notation, as `np.einsum` has it. It runs as matrix products, smallest result first.
  types: {T: [float, int32, int64, half]}
  inputs:
    Xs: {type: T, variadic: true}
  outputs: {Y: T}
  attrs:
    equation: {type: str, doc: "Such as `bij,bjk->bik`, with `...` for axes that broadcast."}

# ---- Reductions ----

ReduceSum:
  doc: The sum over `axes`.
  types: {T: [number, half]}
  inputs: {X: T}
  outputs: {Y: T}
  attrs: &reduction
    axes: {type: axes, default: all, doc: An empty list also means all.}
    keepdims: {type: bool, default: true, doc: Keep the reduced axes at size 1.}
  flops: prod(X)
  linear: true
  any_axis_order: true

ReduceMean:
  doc: The mean over `axes`. That of nothing is NaN.
  types: {T: [float, half]}
  inputs: {X: T}
  outputs: {Y: T}
  attrs: *reduction
  flops: prod(X)
  linear: true
  any_axis_order: true

ReduceMax:
  doc: The largest value over `axes`. NaN wins, and that of nothing is the lowest value. Ties share the gradient.
  types: {T: [number, bool, half]}
  inputs: {X: T}
  outputs: {Y: T}
  attrs: *reduction
  flops: prod(X)
  any_axis_order: true

ReduceMin:
  doc: The smallest value over `axes`. NaN wins, and that of nothing is the highest value. Ties share the gradient.
  types: {T: [number, bool, half]}
  inputs: {X: T}
  outputs: {Y: T}
  attrs: *reduction
  flops: prod(X)
  any_axis_order: true

ReduceProd:
  doc: The product over `axes`.
  types: {T: [number, half]}
  inputs:
    X: &near_one {type: "T[*S]", domain: {min: 0.9, max: 1.1}}
  outputs: {Y: T}
  attrs: *reduction
  flops: prod(X)
  any_axis_order: true

ArgMax:
  <<: &arg_extreme
    types: {T: [number, half]}
    inputs: {X: "T[*S]"}
    outputs: {Y: int64}
    attrs:
      axis: {type: axis, default: 0}
      keepdims: {type: bool, default: true, doc: Keep the axis at size 1.}
      select_last_index: {type: bool, default: false, doc: Ties go to the last index instead of the first.}
    require: S[axis] >= 1
    gradient: none
  doc: The index of the largest value along an axis, or of a NaN.

ArgMin: {<<: *arg_extreme, doc: "The index of the smallest value along an axis, or of a NaN."}

CumSum:
  doc: The running sum along an axis, also known as a prefix sum.
  types: {T: [number, half]}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs: &running
    axis: {type: axis, default: 0}
    exclusive: {type: bool, default: false, doc: Leave each element out of its own result.}
    reverse: {type: bool, default: false, doc: Run from the end.}
  linear: true
  any_axis_order: true

CumProd:
  doc: The running product along an axis.
  types: {T: [number, half]}
  inputs: {X: *near_one}
  outputs: {Y: "T[*S]"}
  attrs: *running
  any_axis_order: true

SumTo:
  doc: Undo a broadcast, by summing `X` down to the shape of `like`.
  types: {T: [number, half]}
  inputs:
    X: T[*S]
    like: {type: "T[*L]", shape_only: true}
  outputs: {Y: "T[*L]"}
  linear: true
  gradient: {X: "Expand(dY, shape=S)"}

ChannelSum:
  doc: The sum over every axis but the channels.
  types: {T: [float, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[C]"}
  ordered: [X]
  linear: true

Softmax:
  doc: "`exp(X)`, scaled to sum to 1 along one axis."
  types: {T: [float, half]}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs: &softmax
    axis: {type: axis, default: -1}
  gradient: {X: "Y * (dY - ReduceSum(dY * Y, axes=axis))"}
  any_axis_order: true

LogSoftmax:
  doc: The logarithm of Softmax, without its underflow.
  types: {T: [float, half]}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs: *softmax
  gradient: {X: "dY - Exp(Y) * ReduceSum(dY, axes=axis)"}
  any_axis_order: true

SoftmaxWithLoss:
  doc: The class probabilities, and their mean cross-entropy with `labels`.
  types: {T: [float, half], I: int}
  inputs:
    logits: T[N, C]
    labels: {type: "I[N]", values: {min: 0, below: C}}
  outputs:
    probabilities: T[N, C]
    loss: T[]

OneHotLike:
  doc: 1 at each row's label and 0 elsewhere, in the shape and dtype of `like`.
  types: {T: [float, half], I: int}
  inputs:
    like: {type: "T[N, C]", shape_only: true}
    labels: {type: "I[N]", values: {min: 0, below: C}}
  outputs: {Y: "T[N, C]"}
  gradient: none

# ---- Normalisation and noise ----

SpatialBN:
  doc: Batch normalisation with given statistics, `(X - mean) / sqrt(var + epsilon) * scale + bias` per channel.
  types: {T: [float, half]}
  inputs: &batch_norm
    X: T[N, C, *S]
    scale: T[C]
    bias: T[C]
    mean: T[C]
    var: {type: "T[C]", domain: {min: 0.3, max: 3}}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs:
    epsilon: &epsilon {type: float, default: 1e-5, min: 0}

SpatialBNTrain:
  doc: >-
    Batch normalisation with the batch's own mean and population variance. `new_mean` is
    `momentum * mean + (1 - momentum) * batch mean`, and `new_var` likewise; pass them to `net.update`.
  types: {T: [float, half]}
  inputs: *batch_norm
  outputs:
    Y: T[N, C, *S]
    new_mean: T[C]
    new_var: T[C]
  ordered: [X, Y]
  attrs:
    epsilon: *epsilon
    momentum: {type: float, default: 0.9, min: 0, max: 1}
  require:
    - N * prod(S) >= 1
  inference: SpatialBN(X, scale, bias, mean, var)

LayerNormalization:
  doc: Bring `X` to mean 0 and variance 1 over all axes from `axis` on; then scale and shift it, with broadcasting.
  types: {T: [float, half]}
  inputs:
    X: T[*S]
    scale: T
    bias: {type: T, optional: true}
  outputs: {Y: "T[*S]"}
  attrs:
    axis: {type: axis, default: -1}
    epsilon: *epsilon
  flops: 7 * prod(S)

RMSNormalization:
  doc: Divide `X` by its root mean square over all axes from `axis` on; then scale it, with broadcasting.
  types: {T: [float, half]}
  inputs: {X: "T[*S]", scale: T}
  outputs: {Y: "T[*S]"}
  attrs:
    axis: {type: axis, default: -1}
    epsilon: *epsilon
  flops: 4 * prod(S)

InstanceNormalization:
  doc: Bring each channel of each sample to mean 0 and variance 1; then scale and shift it.
  types: {T: [float, half]}
  inputs:
    X: T[N, C, *S]
    scale: T[C]
    bias: T[C]
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs:
    epsilon: *epsilon
  require:
    - len(S) >= 1
  flops: 7 * N * C * prod(S)

LRN:
  doc: Local response normalisation, `X / (bias + alpha / size * sum of X² over size channels) ** beta`.
  types: {T: [float, half]}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs:
    size: {type: int, min: 1, max: 1024}
    alpha: {type: float, default: 1e-4, min: 0}
    beta: {type: float, default: 0.75}
    bias: {type: float, default: 1, min: 0}

RandomUniform:
  doc: Floats in [0, 1), each a hash of `seed`, `key` and the element's index, and the same on every device.
  inputs:
    key: &key {type: "int64[]", optional: true, doc: "Left out, a net keeps one and advances it each run."}
  outputs: {Y: "float32[*shape]"}
  attrs:
    shape: {type: sizes, min: 0}
    seed: &seed {type: int, default: 0}
  random: key
  gradient: none

Dropout:
  doc: Zero each element with probability `ratio`, and scale the rest to keep the mean.
  types: {T: [float, half]}
  inputs:
    X: T[*S]
    key: *key
  outputs: {Y: "T[*S]"}
  attrs:
    ratio: {type: float, default: 0.5, min: 0}
    seed: *seed
  require:
    - ratio < 1
  random: key
  linear: [X]
  inference: Identity(X)

# ---- Pointwise arithmetic. Inputs broadcast. With no `gradient`, the scalar rule is differentiated. ----

Add:
  <<: &binary {types: {T: [number, half]}, inputs: {A: T, B: T}, outputs: {C: T}}
  doc: "`A + B`."
  linear: true
  gradient: {A: dC, B: dC}

Sub:
  <<: *binary
  doc: "`A - B`."
  linear: true
  gradient: {A: dC, B: -dC}

Mul:
  <<: *binary
  doc: "`A * B`."
  linear: [A]
  gradient: {A: dC * B, B: dC * A}

Div:
  <<: *binary
  doc: "`A / B`. Integers truncate toward 0, and give 0 for a divisor of 0."
  inputs: {A: T, B: &positive {type: T, domain: {min: 0.3, max: 4}}}
  linear: [A]
  gradient: {A: dC / B, B: -dC * C / B}

Pow:
  <<: *binary
  doc: "`A ** B`."
  inputs: {A: *positive, B: {type: T, domain: {min: -2, max: 3}}}
  gradient:
    # Where a factor is 0, the base is replaced if it would make the other factor infinite.
    A: dC * B * Pow(Where(And(Equal(B, 0), Not(Less(1e-30, Abs(A)))), 1, A), B - 1)
    B: dC * C * Log(Where(Or(Equal(C, 0), And(Equal(A, 0), Equal(B, 0))), 1, A))

Mod:
  <<: *binary
  doc: The remainder of `A / B`, with the sign of `B`. Integers give 0 for a divisor of 0.
  inputs: {A: T, B: *positive}
  attrs:
    fmod: {type: bool, default: false, doc: "Give it the sign of `A` instead, as C does."}

Max:
  <<: *binary
  doc: The larger of `A` and `B`; NaN wins. At a tie the gradient goes to `A`.
  gradient: {A: "Where(Less(A, B), 0, dC)", B: "Where(Less(A, B), dC, 0)"}

Min:
  <<: *binary
  doc: The smaller of `A` and `B`; NaN wins. At a tie the gradient goes to `A`.
  gradient: {A: "Where(Less(B, A), 0, dC)", B: "Where(Less(B, A), dC, 0)"}

Sum:
  doc: The sum of any number of tensors.
  types: {T: [number, half]}
  inputs:
    Xs: {type: T, variadic: true}
  outputs: {Y: T}
  linear: true

Neg:
  <<: &unary_number {types: {T: [number, half]}, inputs: {X: T}, outputs: {Y: T}}
  doc: "`-X`."
  linear: true
  gradient: {X: -dY}

Abs:
  <<: *unary_number
  doc: The absolute value.
  gradient: {X: "Where(Less(X, 0), -dY, Where(Equal(X, 0), 0, dY))"}

Exp:
  <<: &unary {types: {T: [float, half]}, inputs: {X: T}, outputs: {Y: T}}
  doc: "`e ** X`."
  gradient: {X: dY * Y}

Expm1: {<<: *unary, doc: "`e ** X - 1`, accurate near 0.", gradient: {X: dY * Exp(X)}}
Log: {<<: *unary, doc: The natural logarithm., inputs: {X: *positive}, gradient: {X: dY / X}}
Log1p: {<<: *unary, doc: "`log(1 + X)`, accurate near 0.", inputs: {X: *positive}, gradient: {X: dY / (1 + X)}}
Sqrt: {<<: *unary, doc: The square root., inputs: {X: *positive}, gradient: {X: dY / (2 * Y)}}
Sin: {<<: *unary, doc: The sine., gradient: {X: dY * Cos(X)}}
Cos: {<<: *unary, doc: The cosine., gradient: {X: -dY * Sin(X)}}
Tan: {<<: *unary, doc: The tangent., inputs: {X: &within_one {type: T, domain: {min: -0.9, max: 0.9}}}}
Asin: {<<: *unary, doc: The inverse sine., inputs: {X: *within_one}}
Acos: {<<: *unary, doc: The inverse cosine., inputs: {X: *within_one}}
Atan: {<<: *unary, doc: The inverse tangent.}
Sinh: {<<: *unary, doc: The hyperbolic sine.}
Cosh: {<<: *unary, doc: The hyperbolic cosine.}
Asinh: {<<: *unary, doc: The inverse hyperbolic sine.}
Acosh: {<<: *unary, doc: The inverse hyperbolic cosine., inputs: {X: {type: T, domain: {min: 1.2, max: 5}}}}
Atanh: {<<: *unary, doc: The inverse hyperbolic tangent., inputs: {X: *within_one}}
Erf: {<<: *unary, doc: The error function., gradient: {X: dY * 1.1283791670955126 * Exp(-X * X)}}
Floor: {<<: *unary, doc: Round down., gradient: none}
Ceil: {<<: *unary, doc: Round up., gradient: none}
Sign: {<<: *unary_number, doc: "-1, 0 or 1. NaN stays NaN.", gradient: none}
Round: {<<: *unary, doc: "Round to the nearest integer, and halves to even.", gradient: none}

Less:
  <<: &comparison {types: {T: [number, bool, half]}, inputs: {A: T, B: T}, outputs: {C: bool}, gradient: none}
  doc: "`A < B`."

LessOrEqual: {<<: *comparison, doc: "`A <= B`."}
Equal: {<<: *comparison, doc: "`A == B`."}
And: {doc: Both conditions., inputs: {A: bool, B: bool}, outputs: {C: bool}, gradient: none}
Or: {doc: Either condition., inputs: {A: bool, B: bool}, outputs: {C: bool}, gradient: none}
Xor: {doc: Exactly one of two conditions., inputs: {A: bool, B: bool}, outputs: {C: bool}, gradient: none}
Not: {doc: The opposite condition., inputs: {X: bool}, outputs: {Y: bool}, gradient: none}

IsNaN:
  <<: &float_test {types: {T: [float, half]}, inputs: {X: T}, outputs: {Y: bool}, gradient: none}
  doc: Whether `X` is not a number.

IsInf:
  <<: *float_test
  doc: Whether `X` is infinite.
  attrs:
    detect_negative: {type: bool, default: true}
    detect_positive: {type: bool, default: true}

BitwiseAnd:
  <<: &bitwise {types: {T: int}, inputs: {A: T, B: T}, outputs: {C: T}, gradient: none}
  doc: "`A & B`."

BitwiseOr: {<<: *bitwise, doc: The bits that `A` or `B` has.}
BitwiseXor: {<<: *bitwise, doc: "`A ^ B`."}
BitwiseNot: {doc: "`~X`.", types: {T: int}, inputs: {X: T}, outputs: {Y: T}, gradient: none}

BitShift:
  <<: *bitwise
  doc: "`A << B` or `A >> B`. A negative count, or one of the dtype's width or more, moves every bit out."
  attrs:
    direction: {type: str, choices: [LEFT, RIGHT]}

Where:
  doc: "`A` where `condition` holds, and `B` elsewhere."
  types: {T: [number, bool, half]}
  inputs: {condition: bool, A: T, B: T}
  outputs: {C: T}
  linear: [A, B]
  gradient: {A: "Where(condition, dC, 0)", B: "Where(condition, 0, dC)"}

Cast:
  doc: Convert to another dtype. A float is truncated to an integer and saturates; NaN gives 0.
  types: {T: [number, bool, half]}
  inputs: {X: T}
  outputs: {Y: to}
  attrs:
    to:
      type: dtype
      choices: [float32, float64, float16, bfloat16, bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64]
  gradient: {X: "Cast(dY, to=T)"}

# ---- Activations ----

Relu:
  <<: *unary_number
  doc: "`max(X, 0)`."
  gradient: {X: "ReluGradient(dY, Y)"}

ReluGradient:
  doc: "`dY`, but 0 where `Y <= 0`."
  types: {T: [float, half]}
  inputs: {dY: T, Y: T}
  outputs: {dX: T}
  linear: [dY]
  gradient: {dY: "ReluGradient(ddX, Y)", Y: none}

LeakyRelu:
  <<: *unary
  doc: "`X`, or `alpha * X` where it is not above 0."
  attrs:
    alpha: {type: float, default: 0.01}

PRelu:
  doc: "`X`, or `slope * X` where it is not above 0."
  types: {T: [number, half]}
  inputs: {X: T, slope: T}
  outputs: {Y: T}

Clip:
  doc: Limit `X` to the range from `min` to `max`. If they cross, `max` wins.
  types: {T: [number, half]}
  inputs:
    X: T
    min: {type: T, optional: true}
    max: {type: T, optional: true}
  outputs: {Y: T}

Sigmoid: {<<: *unary, doc: "`1 / (1 + e ** -X)`.", gradient: {X: dY * Y * (1 - Y)}}
Tanh: {<<: *unary, doc: The hyperbolic tangent., gradient: {X: dY * (1 - Y * Y)}}
Softplus: {<<: *unary, doc: "`log(1 + e ** X)`, without overflow.", gradient: {X: dY * Sigmoid(X)}}

HardSwish:
  <<: *unary
  doc: "`X * clip(X / 6 + 0.5, 0, 1)`. The gradient is 0 at -3 and 1 at 3."
  gradient: {X: "Where(LessOrEqual(X, -3), 0, Where(LessOrEqual(3, X), dY, dY * (X / 3 + 0.5)))"}

Swish:
  <<: *unary
  doc: "`X * Sigmoid(alpha * X)`, also called SiLU."
  attrs:
    alpha: {type: float, default: 1}
  gradient: {X: dY * (Sigmoid(alpha * X) + alpha * Y * Sigmoid(-alpha * X))}

Elu:
  <<: *unary
  doc: "`X`, or `alpha * (e ** X - 1)` where it is not above 0."
  attrs:
    alpha: {type: float, default: 1}

HardSigmoid:
  <<: *unary
  doc: "`clip(alpha * X + beta, 0, 1)`. The gradient is 0 at both knees."
  attrs:
    alpha: {type: float, default: 0.2}
    beta: {type: float, default: 0.5}

Gelu:
  <<: *unary
  doc: "`X` times the normal distribution function of `X`."
  attrs:
    approximate: {type: str, default: none, choices: [none, tanh]}

# ---- Collectives. Every rank makes the same calls in the same order. Without MPI there is one rank. ----

Allreduce:
  doc: The sum of `X` over the ranks, on every rank.
  types: {T: [number, half]}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs:
    comm: &comm {type: str, default: world, doc: "The communicator's name, which `data_parallel` sets."}
  collective: true
  linear: true
  gradient: {X: Allreduce(dY)}

Broadcast:
  doc: The `X` of the rank `root`, on every rank.
  types: {T: any}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs:
    root: {type: int, default: 0, min: 0}
    comm: *comm
  collective: true
  linear: true
  gradient: {X: "Where(Equal(RankLike(X), root), Allreduce(dY), 0)"}

RankLike:
  doc: This process's rank, in the shape and dtype of `like`.
  types: {T: [float, int32, int64, half]}
  inputs:
    like: {type: "T[*S]", shape_only: true}
  outputs: {Y: "T[*S]"}
  attrs: {comm: *comm}
  collective: true
  gradient: none

# ---- Quantized inference. An integer q stands for (q - zero_point) * scale. ----

QuantizeLinear:
  doc: "`round(x / y_scale) + y_zero_point`, with halves to even, saturated. Without a zero point it gives uint8."
  types: {Q: [uint8, int8, uint16, int16]}
  inputs:
    x: float32
    y_scale: &scale {type: float32, values: {above: 0, below: 1e999}}
    y_zero_point: {type: Q, optional: true}
  outputs: {y: Q}
  attrs: &quantized_axis
    axis: {type: int, default: 1, doc: The axis along which several scales and zero points lie.}

DequantizeLinear:
  doc: "`(x - x_zero_point) * x_scale`."
  types: {Q: [uint8, int8, uint16, int16, int32]}
  inputs:
    x: Q
    x_scale: *scale
    x_zero_point: {type: Q, optional: true}
  outputs: {y: float32}
  attrs: *quantized_axis

ConvInteger:
  doc: Conv of `x - x_zero_point` and `w - w_zero_point`, exactly. `w` may have a zero point for each filter.
  types: {TX: &bytes [uint8, int8], TW: *bytes}
  inputs:
    x: TX[N, C, *S]
    w: TW[M, C // group, *K]
    x_zero_point: {type: TX, optional: true}
    w_zero_point: {type: TW, optional: true}
  outputs: {y: "int32[N, M, *O]"}
  ordered: [x, w, y]
  window: {input: S, kernel: K, output: O}
  attrs: {group: *group, auto_pad: *auto_pad}
  require: *groups_divide
  flops: *conv_flops

QLinearConv:
  doc: ConvInteger plus `b`, requantized. `w` may have a scale and a zero point for each filter.
  types: {TX: *bytes, TW: *bytes, TY: *bytes}
  inputs:
    x: TX[N, C, *S]
    x_scale: *scale
    x_zero_point: TX
    w: TW[M, C // group, *K]
    w_scale: *scale
    w_zero_point: TW
    y_scale: *scale
    y_zero_point: TY
    b: {type: "int32[M]", optional: true, doc: Its scale is `x_scale * w_scale`.}
  outputs: {y: "TY[N, M, *O]"}
  ordered: [x, w, y]
  window: {input: S, kernel: K, output: O}
  attrs: {group: *group, auto_pad: *auto_pad}
  require: *groups_divide
  flops: *conv_flops

MatMulInteger:
  doc: MatMul of `a - a_zero_point` and `b - b_zero_point`, exactly. Those may be per row of `a` and per column of `b`.
  types: {TA: *bytes, TB: *bytes}
  inputs:
    a: TA
    b: TB
    a_zero_point: {type: TA, optional: true}
    b_zero_point: {type: TB, optional: true}
  outputs: {y: int32}
  flops: 2 * prod(y) * a[-1]

QLinearMatMul:
  doc: MatMulInteger, requantized. Scales and zero points may be per row of `a` and per column of `b`.
  types: {TA: *bytes, TB: *bytes, TY: *bytes}
  inputs:
    a: TA
    a_scale: *scale
    a_zero_point: TA
    b: TB
    b_scale: *scale
    b_zero_point: TB
    y_scale: *scale
    y_zero_point: TY
  outputs: {y: TY}
  flops: 2 * prod(y) * a[-1]

MatMulNBits:
  doc: >-
    `A @ W.T + bias`, where `W` is `(code - zero_point) * scale` and is never held as floats. Each row of `W` is divided
    into blocks of `block_size` codes, and each block has a scale and a zero point.
  types: {T: float, Z: [uint8, float]}
  inputs:
    A: T[*S, K]
    B: {type: "uint8[N, G, L]", doc: "The codes of each block. Of 4 bits, the low half of a byte comes first."}
    scales: T[N, G]
    zero_points: {type: "Z[N, G]", optional: true, doc: "`2 ** (bits - 1)` by default."}
    bias: {type: "T[N]", optional: true}
  outputs: {Y: "T[*S, N]"}
  attrs:
    bits: {type: int, default: 4, choices: [4, 8]}
    block_size: {type: int, min: 1}
  require:
    - G == (K + block_size - 1) // block_size
    - L == (block_size * bits + 7) // 8
  flops: 2 * prod(S) * N * K
