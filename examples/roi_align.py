"""RoIAlign as a plugin: an index input, any number of boxes, and a gradient that is an op of its own.

Check it with `opframe check --plugin examples/roi_align.py`.
"""

from pathlib import Path

import numba
import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_name("roi_align.yaml"))


def axis_taps(starts, ends, bins, samples, size):
    """Along one axis: the pixels that each bin of each box reads, and their weights. Both are [R, bins, taps]."""
    fractions = (np.arange(bins * samples).reshape(bins, samples) + 0.5) / (bins * samples)
    with np.errstate(invalid="ignore"):
        points = (starts - 0.5)[:, None, None] + (ends - starts)[:, None, None] * fractions
    inside = (points >= -1) & (points <= size)  # false for NaN, so no box can index outside the image
    points = np.where(inside, points, 0).clip(0, size - 1)
    low = points.astype(np.int64)
    pixels = np.concatenate([low, np.minimum(low + 1, size - 1)], axis=2)
    weights = np.concatenate([inside * (1 - (points - low)), inside * (points - low)], axis=2)
    return pixels, weights / samples


def taps(boxes, image_shape, height, width, samples, scale):
    left, top, right, bottom = boxes.T.astype(np.float64) * scale
    return (
        *axis_taps(top, bottom, height, samples, image_shape[2]),
        *axis_taps(left, right, width, samples, image_shape[3]),
    )


@of.reference("RoIAlign")
def reference(X, boxes, images, *, height, width, samples, scale):
    rows, row_weights, columns, column_weights = taps(boxes, X.shape, height, width, samples, scale)
    Y = np.empty((len(boxes), X.shape[1], height, width), X.dtype)
    for r, image in enumerate(images):
        read = X[image][:, rows[r]][..., columns[r]]
        Y[r] = np.einsum("ciajb,ia,jb->cij", read, row_weights[r], column_weights[r])
    return Y


@of.reference("RoIAlignGradient")
def gradient_reference(dY, boxes, images, like, *, height, width, samples, scale):
    rows, row_weights, columns, column_weights = taps(boxes, like.shape, height, width, samples, scale)
    dX = np.zeros(like.shape)
    for r, image in enumerate(images):
        shares = np.einsum("cij,ia,jb->ciajb", dY[r], row_weights[r], column_weights[r])
        np.add.at(dX[image], (slice(None), rows[r][:, :, None, None], columns[r]), shares)
    return dX.astype(dY.dtype)


@numba.njit(nogil=True)
def pool(x, images, rows, row_weights, columns, column_weights, y):
    for r, c, i, j in np.ndindex(y.shape):
        plane, total = x[images[r], c], 0.0
        for a in range(rows.shape[2]):
            for b in range(columns.shape[2]):
                total += row_weights[r, i, a] * column_weights[r, j, b] * plane[rows[r, i, a], columns[r, j, b]]
        y[r, c, i, j] = total


@numba.njit(nogil=True)
def spread(dy, images, rows, row_weights, columns, column_weights, dx):
    dx[:] = 0
    for r, c, i, j in np.ndindex(dy.shape):
        plane, share = dx[images[r], c], dy[r, c, i, j]
        for a in range(rows.shape[2]):
            for b in range(columns.shape[2]):
                plane[rows[r, i, a], columns[r, j, b]] += row_weights[r, i, a] * column_weights[r, j, b] * share


# `values` in the schema has checked the image indices before either kernel runs.
@of.kernel("RoIAlign", device="cpu")
def kernel(X, boxes, images, Y, *, height, width, samples, scale):
    pool(X, images, *taps(boxes, X.shape, height, width, samples, scale), Y)


@of.kernel("RoIAlignGradient", device="cpu")
def gradient_kernel(dY, boxes, images, like, dX, *, height, width, samples, scale):
    spread(dY, images, *taps(boxes, dX.shape, height, width, samples, scale), dX)


def main():
    ramp = np.arange(64.0).reshape(1, 1, 8, 8)
    boxes, images = np.array([[1.0, 1.0, 5.0, 5.0], [2.0, 0.5, 7.5, 4.0]]), np.array([0, 0])
    print(of.ops.RoIAlign(ramp, boxes, images, height=2, width=2))
    print("with no boxes:", of.ops.RoIAlign(ramp, boxes[:0], images[:0], height=2, width=2).shape)
    print(of.gradcheck(lambda x: of.ops.RoIAlign(x, boxes, images, height=2, width=2), ramp))


if __name__ == "__main__":
    main()
