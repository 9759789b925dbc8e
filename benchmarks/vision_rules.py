"""Eight ops that PyTorch lacks, as indexed rules."""

from pathlib import Path

import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_suffix(".yaml"))


def neighbours(position):
    """The two whole places around a position, each with its weight."""
    low = np.floor(position)
    return (low.astype("int64"), 1 - (position - low)), (low.astype("int64") + 1, position - low)


def bilinear(X, n, c, y, x):
    return sum(wy * wx * X.padded()[n, c, row, column] for row, wy in neighbours(y) for column, wx in neighbours(x))


@of.indexed("Correlation")
def correlation(A, B, *, radius):
    n, c, y, x, i, j = of.indices(*A.shape, 2 * radius + 1, 2 * radius + 1)
    product = A[n, c, y, x] * B.padded()[n, c, y + i - radius, x + j - radius]
    return product.mean(c).tensor(n, (i, j), y, x)


@of.indexed("DeformColumns")
def deform_columns(X, offset, mask):
    n, c, y, x, k = of.indices(*X.shape, 9)
    sample = bilinear(X, n, c, offset[n, k, 0, y, x] + (y + k // 3 - 1), offset[n, k, 1, y, x] + (x + k % 3 - 1))
    return (sample * mask[n, k, y, x]).tensor(n, (c, k), y, x)


@of.indexed("BoxPool")
def box_pool(X, boxes, *, size, samples):
    n, r, c, y, x, i, j = of.indices(*boxes.shape[:2], X.shape[1], size, size, samples, samples)
    left, top, right, bottom = (boxes[n, r, side] for side in range(4))
    down, across = (y * samples + i + 0.5) / (size * samples), (x * samples + j + 0.5) / (size * samples)
    sample = bilinear(X, n, c, top + (bottom - top) * down, left + (right - left) * across)
    return sample.mean(i, j).tensor(n, r, c, y, x)


@of.indexed("BilateralSlice")
def bilateral_slice(grid, guide):
    (N, C, D, h, w), (_, H, W) = grid.shape, guide.shape
    n, c, y, x = of.indices(N, C, H, W)
    corners = [
        wz * wy * wx * grid.padded()[n, c, level, row, column]
        for level, wz in neighbours(guide[n, y, x] * (D - 1))
        for row, wy in neighbours(y * ((h - 1) / np.maximum(H - 1, 1)))
        for column, wx in neighbours(x * ((w - 1) / np.maximum(W - 1, 1)))
    ]
    return sum(corners).tensor(n, c, y, x)


@of.indexed("SelectiveScan")
def selective_scan(u, delta, A, B, C):
    n, t, d, s = of.indices(*u.shape, A.shape[1])
    step = delta[n, t, d]
    state = of.scan(lambda h: np.exp(step * A[d, s]) * h + step * u[n, t, d] * B[n, t, s], t)
    return (state * C[n, t, s]).sum(s).tensor(n, t, d)


@of.indexed("SegmentSoftmax")
def segment_softmax(scores, target, *, nodes):
    e, h = of.indices(*scores.shape)
    at, shape = (target[e], h), (nodes, scores.shape[1])
    weight = np.exp(scores[e, h] - of.scatter(scores[e, h], at, shape, combine="max")[at])
    return (weight / of.scatter(weight, at, shape)[at]).tensor(e, h)


@of.indexed("Splat")
def splat(X, flow):
    n, c, y, x = of.indices(*X.shape)
    corners = [
        of.scatter(wy * wx * X[n, c, y, x], (n, c, row, column), X.shape, drop=True)
        for row, wy in neighbours(flow[n, 0, y, x] + y)
        for column, wx in neighbours(flow[n, 1, y, x] + x)
    ]
    return sum(corner[n, c, y, x] for corner in corners).tensor(n, c, y, x)


@of.indexed("NearestDistance")
def nearest_distance(P, Q):
    n, p, d, q = of.indices(*P.shape, Q.shape[1])
    return ((P[n, p, d] - Q[n, q, d]) ** 2).sum(d).min(q).tensor(n, p)
