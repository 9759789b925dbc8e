"""Ops as users write them. Each maker defines a right op or, given the name of a bug, a wrong one."""

import contextlib
import itertools

import numba
import numpy as np
from declaring import declared

import opframe as of
from opframe import ops

MAKERS = {}


@contextlib.contextmanager
def defined(family, bug=None):
    """Gives the op's name, and takes the op out of the catalog again."""
    with contextlib.ExitStack() as stack:
        MAKERS[family](lambda text: stack.enter_context(declared(text)), bug)
        yield family


def maker(function):
    MAKERS[function.__name__.title().replace("_", "")] = function
    return function


@maker
def pixel_shuffle(declare, bug):
    height = "H + r" if bug == "shape rule" else "H * r"
    require = "" if bug == "missing requirement" else "require: ['C % (r * r) == 0']"
    declare(f"""
PixelShuffle:
  types: {{T: any}}
  inputs: {{X: "T[N, C, H, W]"}}
  outputs: {{Y: "T[N, C // (r * r), {height}, W * r]"}}
  ordered: [X, Y]
  attrs: {{r: {{type: int, default: 2, min: 1}}}}
  {require}
  linear: true
  gradient: {{X: PixelUnshuffle(dY)}}
PixelUnshuffle:
  types: {{T: any}}
  inputs: {{X: "T[N, C, H, W]"}}
  outputs: {{Y: "T[N, C * r * r, H // r, W // r]"}}
  ordered: [X, Y]
  attrs: {{r: {{type: int, default: 2, min: 1}}}}
  require: [H % r == 0, W % r == 0]
  gradient: {{X: PixelShuffle(dY)}}
""")

    @of.reference("PixelShuffle")
    def shuffle(X, *, r):
        n, _, h, w = X.shape
        return X.reshape(n, -1, r, r, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, h * r, w * r)

    @of.reference("PixelUnshuffle")
    def unshuffle(X, *, r):
        n, c, h, w = X.shape
        axes = (0, 1, 5, 3, 2, 4) if bug == "inverse permutation" else (0, 1, 3, 5, 2, 4)
        return X.reshape(n, c, h // r, r, w // r, r).transpose(axes).reshape(n, -1, h // r, w // r)

    @of.kernel("PixelShuffle", order="NHWC")
    def channels_last(X, Y, *, r):
        channels = Y.shape[-1]
        source = (
            X.real
            if bug == "imaginary part"
            else X.astype(float)
            if bug == "through float" and X.dtype == np.int64
            else X
        )
        for i, j in np.ndindex(r, r):
            k = i * r + j
            taken = slice(k * channels, (k + 1) * channels) if bug == "only NHWC" else slice(k, None, r * r)
            Y[:, i::r, j::r] = source[..., taken]


@maker
def temporal_shift(declare, bug):
    declare(
        """
TemporalShift:
  types: {T: float}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
  attrs:
    segments: {type: int, min: 1}
    fold: {type: int, default: 1, min: 0}
    reverse: {type: bool, default: false}
  require: [N % segments == 0, 2 * fold <= C]
  linear: true
  gradient: {X: "TemporalShift(dY, reverse=%s)"}
""".replace("%s", "reverse" if bug == "gradient not reversed" else "not reverse")
    )

    def shift(X, Y, segments, fold, reverse, clears):
        x, y = (a.reshape(len(a) // segments, segments, *a.shape[1:]) for a in (X, Y))
        x, y = (x[:, ::-1], y[:, ::-1]) if reverse else (x, y)
        if clears:
            y[:, -1, :fold] = y[:, 0, fold : 2 * fold] = 0
        y[:, :-1, :fold], y[:, 1:, fold : 2 * fold] = x[:, 1:, :fold], x[:, :-1, fold : 2 * fold]
        y[:, :, 2 * fold :] = x[:, :, 2 * fold :]
        return Y

    @of.reference("TemporalShift")
    def reference(X, *, segments, fold, reverse):
        return shift(X, np.zeros(X.shape, X.dtype), segments, fold, reverse, False)

    @of.kernel("TemporalShift")
    def kernel(X, Y, *, segments, fold, reverse):
        fold = min(fold, 1) if bug == "attribute ignored" else fold
        shift(X, Y, len(X) if bug == "batch of clips" else segments, fold, reverse, bug != "edge not cleared")


@maker
def box_filter(declare, bug):
    declare("""
BoxFilter:
  types: {T: float}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *O]"}
  ordered: [X, Y]
  window: {input: S, kernel: K, output: O}
  require: [len(S) == 2]
  linear: true
  gradient: {X: "BoxSpread(dY, X)"}
BoxSpread:
  types: {T: float}
  inputs: {dY: "T[N, C, *O]", like: {type: "T[N, C, *S]", shape_only: true}}
  outputs: {dX: "T[N, C, *S]"}
  ordered: [dY, like, dX]
  window: {input: S, kernel: K, output: O}
  require: [len(S) == 2]
""")

    def taps(output, kernel, stride, dilation):
        for tap in np.ndindex(*kernel):
            axes = zip(tap, output, stride, dilation)
            yield (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes))

    @of.reference("BoxFilter")
    def reference(X, *, window, kernel, stride, dilation, pad):
        padded = np.pad(X, [(0, 0), (0, 0), *zip(pad[:2], pad[2:])])
        return sum(padded[tap] for tap in taps(window.output, kernel, stride, dilation))

    @of.kernel("BoxFilter")
    def forward(X, Y, *, kernel, stride, dilation, pad):
        stride, dilation = (dilation, stride) if bug == "stride and dilation swapped" else (stride, dilation)
        stride = (stride[0],) * 2 if bug == "one stride for both axes" else stride
        begin = pad[2:] if bug == "end pad for begin pad" else pad[:2]
        if bug != "output not zeroed":
            Y[...] = 0
        for tap in np.ndindex(*kernel):
            at = [np.arange(n) * s + k * d - p for n, s, k, d, p in zip(Y.shape[2:], stride, tap, dilation, begin)]
            inside = [(i >= (bug == "padded edge" and p > 0)) & (i < n) for i, n, p in zip(at, X.shape[2:], begin)]
            Y[(..., *np.ix_(*inside))] += X[(..., *np.ix_(*(i[ok] for i, ok in zip(at, inside))))]

    @of.kernel("BoxSpread")
    def backward(dY, like, dX, *, kernel, stride, dilation, pad):
        padded = np.pad(np.zeros_like(dX), [(0, 0), (0, 0), *zip(pad[:2], pad[2:])])
        for tap in taps(dY.shape[2:], kernel, stride, dilation):
            padded[tap] = dY if bug == "= for +=" else padded[tap] + dY
        inside = padded[..., pad[0] : pad[0] + dX.shape[2], pad[1] : pad[1] + dX.shape[3]]
        dX[...] = dX + inside if bug == "gradient not zeroed" else inside


@maker
def scaled_tanh(declare, bug):
    factor = {"gradient 0.1% off": "1.001 * alpha", "attribute missing from gradient": "1"}.get(bug, "alpha")

    second = "ddX * dY * Y" if bug == "second gradient" else "-2 * ddX * dY * Y"
    declare(f"""
ScaledTanh:
  types: {{T: float}}
  inputs: {{X: "T[*S]"}}
  outputs: {{Y: "{"float32" if bug == "output dtype" else "T"}[*S]"}}
  attrs: {{alpha: {{type: float, default: 1}}}}
  linear: {str(bug == "not linear").lower()}
  gradient: {{X: "{factor} * TanhSlope(dY, Y)"}}
TanhSlope:
  types: {{T: float}}
  inputs: {{dY: "T[*S]", Y: "T[*S]"}}
  outputs: {{dX: "T[*S]"}}
  gradient: {{dY: "TanhSlope(ddX, Y)", Y: "{second}"}}
""")
    of.reference("ScaledTanh")(lambda X, *, alpha: np.tanh(alpha * X))
    of.reference("TanhSlope")(lambda dY, Y: dY * (1 - Y * Y))
    if bug == "float32 backward kernel":
        of.kernel("TanhSlope", dtypes=["float32"])(lambda dY, Y, dX: np.multiply(dY, 1 - Y, out=dX))
    remembered = {}

    @of.kernel("ScaledTanh", strides=bug == "strides ignored")
    def kernel(X, Y, *, alpha):
        x, y = X.ravel("K" if bug == "strides ignored" else "C"), Y.reshape(-1)
        x = x.astype(np.float32) if bug == "float32 arithmetic" else x
        alpha = float(np.float32(alpha)) if bug == "float32 attribute" else alpha
        if bug == "input overwritten":
            x *= alpha
            alpha = 1
        if bug == "needs writable inputs" and not X.flags.writeable:
            raise TypeError("No matching definition for argument type(s) readonly array")
        result = np.tanh(np.clip(alpha * x, -5, 5) if bug == "early saturation" else alpha * x)
        if bug == "stale cache" and x.size > 60:
            result = remembered.setdefault((X.shape, X.dtype, alpha, np.abs(X).max() < 99), result)
        count = {
            "vector remainder": x.size - x.size % 8 * (x.size > 8),
            "parallel remainder": x.size - (x.size > 100_000),
        }.get(bug, x.size)
        y[:count] = result[:count]
        if bug == "thread count" and of.get_num_threads() == 3:
            y[x.size // 3 * 3 :] = 0


@numba.njit
def _double(x, y, count, ahead):
    for i in range(count):
        y[i] = 2 * x[i] + 0 * x[i + ahead]


@maker
def double(declare, bug):
    declare(
        """
Double:
  types: {T: [float32]}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  gradient: {X: FACTOR * dY}
""".replace("FACTOR", "2.002" if bug == "float32 gradient 0.1% off" else "2")
    )
    of.reference("Double")(lambda X: 2 * X)

    @of.kernel("Double")
    def kernel(X, Y):
        while bug == "hang" and X.size > 4:
            pass
        if bug == "segfault" and X.size > 4:
            np.lib.stride_tricks.as_strided(Y, (2,), (1 << 46,))[1] = 0
        if bug == "write before the start":
            np.lib.stride_tricks.as_strided(Y, (2,), (-4,))[1] = 0
        x = np.pad(X.ravel(), (0, -X.size % 4)) if bug == "write past the end" else X.ravel()
        _double(x, Y.reshape(-1), x.size, int(bug == "read past the end"))


@maker
def channel_scale(declare, bug):
    declare("""
ChannelScale:
  types: {T: float}
  inputs: {X: "T[N, C, *S]", scale: "T[C]", bias: {type: "T[C]", optional: true}}
  outputs: {Y: "T[N, C, *S]"}
  ordered: [X, Y]
""")

    def spread(vector, X, order):
        return vector.reshape(-1, *[1] * (X.ndim - 2)) if order == "NCHW" else vector

    @of.reference("ChannelScale")
    def reference(X, scale, bias, *, order):
        shift = (
            0 if bias is None or (bug == "reference differs in NHWC" and order == "NHWC") else spread(bias, X, order)
        )
        return X * spread(scale, X, order) + shift

    if bug != "reference differs in NHWC":

        @of.kernel("ChannelScale")
        def kernel(X, scale, bias, Y, *, order):
            Y[...] = X * spread(scale, X, order)
            if bias is not None or bug == "optional input required":
                Y += spread(bias, X, order)

    @of.gradient("ChannelScale")
    def gradient(op, dY, wanted):
        (X, scale, _), order = op.inputs, op.attrs["order"]
        summed = dY
        if bug == "not summed over the batch":
            summed = ops.Slice(dY, starts=[0], ends=[1])
        return {
            "X": ops.ChannelScale(dY, scale, order=order),
            "scale": ops.ChannelSum(dY * X, order=order),
            "bias": ops.ChannelSum(summed, order=order),
        }


@maker
def segment_sum(declare, bug):
    declare("""
SegmentSum:
  types: {T: float, I: [int32, int64]}
  inputs: {X: "T[N, D]", ids: {type: "I[N]", values: {min: 0, below: count}}}
  outputs: {Y: "T[count, D]"}
  attrs: {count: {type: int, min: 1}}
  linear: [X]
  gradient: {X: "Gather(dY, ids)"}
""")

    @of.reference("SegmentSum")
    def reference(X, ids, *, count):
        return (np.arange(count)[:, None] == ids).astype(X.dtype) @ X

    @of.kernel("SegmentSum")
    def kernel(X, ids, Y):
        if bug == "empty input" and not len(X):
            return
        Y[...] = 0
        if bug == "repeated indices":
            Y[ids] += X
        else:
            np.add.at(Y, ids, X)


@maker
def row_max(declare, bug):
    declare("""
RowMax:
  doc: The largest value along an axis, and its first place. NaN wins.
  types: {T: float}
  inputs: {X: "T[N, D]"}
  outputs: {Y: "T[N]", place: {type: "int64[N]", optional: true}}
  require: [D >= 1]
""")
    of.reference("RowMax")(lambda X: (X.max(1), X.argmax(1)))

    @of.kernel("RowMax")
    def kernel(X, Y, place):
        Y[...] = (np.fmax if bug == "NaN dropped" else np.maximum).reduce(
            X, 1, initial=0 if bug == "starts at 0" else -np.inf
        )
        if place is not None or bug == "unwanted output written":
            place[...] = X.shape[1] - 1 - X[:, ::-1].argmax(1) if bug == "last of a tie" else X.argmax(1)


@maker
def rms_norm(declare, bug):
    declare("""
RmsNorm:
  types: {T: float}
  inputs: {X: "T[*B, D]", weight: "T[D]"}
  outputs: {Y: "T[*B, D]"}
  attrs: {epsilon: {type: float, default: 1e-5, min: 0}}
""")

    @of.reference("RmsNorm")
    def reference(X, weight, *, epsilon):
        return X / np.sqrt((X * X).mean(-1, keepdims=True) + epsilon) * weight

    @of.composition("RmsNorm")
    def composition(X, weight, *, epsilon):
        mean = ops.ReduceMean(X * X, axes=-1)
        return (
            X / (ops.Sqrt(mean) + epsilon if bug == "epsilon outside the root" else ops.Sqrt(mean + epsilon)) * weight
        )


@maker
def roll(declare, bug):
    declare("""
Roll:
  types: {T: number}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs: {shifts: {type: ints}}
  require: [len(shifts) == len(S), len(S) >= 1]
  linear: true
  gradient: {X: "Roll(dY, shifts=-shifts)"}
""")
    of.reference("Roll")(lambda X, *, shifts: np.roll(X, shifts, range(X.ndim)))

    @of.kernel("Roll")
    def kernel(X, Y, *, shifts):
        signed = [abs(shift) if bug == "negative attribute" else shift for shift in shifts]
        Y[...] = X[np.ix_(*((np.arange(n) - shift) % n for n, shift in zip(X.shape, signed)))]


@maker
def matrix_product(declare, bug):
    declare("""
MatrixProduct:
  types: {T: float}
  inputs: {A: "T[M, K]", B: "T[K, N]"}
  outputs: {Y: "T[M, N]"}
  gradient: {A: "MatMul(dY, B, transpose_b=True)", B: "MatMul(A, dY, transpose_a=True)"}
""")
    of.reference("MatrixProduct")(lambda A, B: A @ B)

    @of.planner("MatrixProduct", epilogue=True, in_place=bug == "not fit for in place")
    def plan(call):
        depth, columns = call.inputs[1].shape
        packs = call.constant[1]
        order = "F" if bug == "packed weights" else "C"
        packed = packs and call.packed(
            [1], depth * columns, call.inputs[1].dtype, lambda B, P: np.copyto(P, B.ravel(order))
        )
        finish = call.epilogue
        if finish.rule:
            return None

        def launch(*arrays):
            A, B, Y = arrays[:3]
            B = arrays[packed].reshape(depth, columns) if packs else B
            Y[...] = 0
            for start in reversed(range(0, depth, 32)):
                Y[...] = A[:, start : start + 32] @ B[start : start + 32] + (0 if bug == "second block" else Y)
            if bug == "clip before addend":
                np.clip(Y, finish.low, finish.high, out=Y)
            Y[...] = np.clip(Y + (0 if finish.addend is None else arrays[finish.addend]), finish.low, finish.high)

        return launch


@maker
def quantise(declare, bug):
    declare("""
Quantise:
  types: {T: float}
  inputs: {X: "T[*S]"}
  outputs: {Y: "T[*S]"}
  attrs: {step: {type: float, default: 0.1, min: 0.01}}
  gradient: none
""")
    of.reference("Quantise")(lambda X, *, step: np.rint(X / step) * step)

    @of.kernel("Quantise")
    def kernel(X, Y, *, step):
        scaled = X * (1 / step)
        Y[...] = (np.floor(scaled + 0.5) if bug == "halves round up" else np.rint(scaled)) * step


@maker
def log_ratio(declare, bug):
    declare(
        """
LogRatio:
  types: {T: float}
  inputs: {P: "T[*S]"}
  outputs: {Y: "T[*S]"}
  gradient: {P: "dY / (P * (1 SIGN P))"}
""".replace("SIGN", "+" if bug == "gradient on a narrow domain" else "-")
    )
    of.reference("LogRatio")(lambda P: np.log(P / (1 - P)))
    of.kernel("LogRatio")(lambda P, Y: np.subtract(np.log(P), np.log1p(-P), out=Y))


@maker
def crop(declare, bug):
    declare("""
Crop:
  types: {T: float}
  inputs: {X: "T[N, C, H, W]"}
  outputs: {Y: "T[N, C, H - border[0] - border[2], W - border[1] - border[3]]"}
  attrs: {border: {type: ints, min: 0}, block: {type: int, choices: [8, 12]}}
  require: [len(border) == 4, H % block == 0, W == 2 * H + 1, C == 3, "border[0] + border[2] < H"]
  gradient: {X: "Pad(dY, pads=(0, 0, border[0], border[1], 0, 0, border[2], border[3]))"}
""")

    @of.reference("Crop")
    def reference(X, *, border):
        top, left, bottom, right = border
        Y = np.zeros((*X.shape[:2], X.shape[2] - top - bottom, X.shape[3] - left - right), X.dtype)
        for n, c, h in itertools.product(*map(range, Y.shape[:3])):
            Y[n, c, h] = X[n, c, h + top, left : X.shape[3] - right]
        return Y


@maker
def halve(declare, bug):
    declare("""
Halve:
  types: {T: float}
  inputs: {X: "T[N, L]"}
  outputs: {Y: T}
  gradient: none
""")
    of.reference("Halve")(lambda X: X[:, ::2])

    @of.shape_rule("Halve")
    def rule(X):
        rows, length = X.shape
        rounds_down = bug == "symbolic shape" and not isinstance(length, int)
        return of.TensorType((rows, (length + (not rounds_down)) // 2), X.dtype)


@maker
def gain(declare, bug):
    declare("""
Gain:
  types: {T: float}
  inputs: {X: "T[N, C]", W: "T[C]", b: "T[C]"}
  outputs: {Y: "T[N, C]"}
  affine: {weights: W, bias: b}
  gradient: none
""")
    of.reference("Gain")(lambda X, W, b: (X + b) * W if bug == "bias before the weights" else X * W + b)


@maker
def running_sum(declare, bug):
    declare("""
RunningSum:
  types: {T: float}
  inputs: {X: "T[N, C, *S]"}
  outputs: {Y: "T[N, C, *S]"}
  attrs: {axis: {type: axis, default: 0}}
  any_axis_order: true
  gradient: none
""")
    of.reference("RunningSum")(lambda X, *, axis: X.cumsum(axis).cumsum(1) if bug == "fixed axis" else X.cumsum(axis))
