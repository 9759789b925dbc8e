"""Ops of other kinds, each as an indexed rule and as PyTorch's users write it."""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from vision_rules import neighbours

import opframe as of
from opframe import ops

of.load_ops(Path(__file__).with_suffix(".yaml"))

# By op: the PyTorch function, what makes its inputs from a random generator, and its attributes.
CASES = {}


def peer(op, *inputs, **attrs):
    """An input is a shape of normal floats, or a function of the generator."""

    def make(rng):
        return [item(rng) if callable(item) else rng.standard_normal(item, dtype=np.float32) for item in inputs]

    def register(function):
        CASES[op] = function, make, attrs
        return function

    return register


def uniform(*shape):
    return lambda rng: rng.random(shape, dtype=np.float32)


def ids(below, *shape):
    return lambda rng: rng.integers(0, below, shape)


def shifted(X, radius, value=0.0):
    """The image at each offset of a window."""
    (H, W), padded = X.shape[2:], functional.pad(X, [radius] * 4, value=value)
    return [padded[:, :, i : i + H, j : j + W] for i in range(2 * radius + 1) for j in range(2 * radius + 1)]


@of.indexed("HeatStep")
def heat_step(U, conductivity):
    (z, y, x), V = of.indices(*U.shape), U.padded()
    around = sum(V[z + d, y, x] + V[z, y + d, x] + V[z, y, x + d] for d in (-1, 1))
    return (U[z, y, x] + conductivity[z, y, x] * (around - 6 * U[z, y, x])).tensor(z, y, x)


@peer("HeatStep", (96, 128, 160), uniform(96, 128, 160))
def torch_heat_step(U, conductivity):
    V, inner = functional.pad(U, [1] * 6), slice(1, -1)
    around = sum(V[d, inner, inner] + V[inner, d, inner] + V[inner, inner, d] for d in (slice(-2), slice(2, None)))
    return U + conductivity * (around - 6 * U)


@of.indexed("BilateralFilter")
def bilateral_filter(X, *, radius):
    n, c, y, x, i, j = of.indices(*X.shape, 2 * radius + 1, 2 * radius + 1)
    other = X.padded()[n, c, y + i - radius, x + j - radius]
    weight = np.exp(-((other - X[n, c, y, x]) ** 2))
    return ((weight * other).sum(i, j) / weight.sum(i, j)).tensor(n, c, y, x)


@peer("BilateralFilter", (2, 3, 256, 320), radius=2)
def torch_bilateral_filter(X, *, radius):
    others = shifted(X, radius)
    weights = [torch.exp(-((other - X) ** 2)) for other in others]
    return sum(weight * other for weight, other in zip(weights, others)) / sum(weights)


@of.indexed("Dilation")
def dilation(X, element, *, radius):
    n, c, y, x, i, j = of.indices(*X.shape, *element.shape[1:])
    return (X.padded(-np.inf)[n, c, y + i - radius, x + j - radius] + element[c, i, j]).max(i, j).tensor(n, c, y, x)


@peer("Dilation", (4, 32, 64, 64), (32, 5, 5), radius=2)
def torch_dilation(X, element, *, radius):
    return (torch.stack(shifted(X, radius, -torch.inf), 2) + element.flatten(1)[..., None, None]).amax(2)


@of.indexed("Involution")
def involution(X, filters):
    n, c, y, x, i, j = of.indices(*X.shape, 3, 3)
    return (X.padded()[n, c, y + i - 1, x + j - 1] * filters[n, 3 * i + j, y, x]).sum(i, j).tensor(n, c, y, x)


@peer("Involution", (4, 64, 56, 56), (4, 9, 56, 56))
def torch_involution(X, filters):
    return sum(tap * filters[:, k, None] for k, tap in enumerate(shifted(X, 1)))


@of.indexed("WindowAttention")
def window_attention(Q, K, V, *, radius):
    n, t, d, k = of.indices(*Q.shape, 2 * radius + 1)
    score = (Q[n, t, d] * K.padded()[n, t + k - radius, d]).sum(d) / np.sqrt(Q.shape[2])
    weight = np.exp(score - score.max(k))
    return (weight / weight.sum(k) * V.padded()[n, t + k - radius, d]).sum(k).tensor(n, t, d)


@peer("WindowAttention", (8, 1024, 64), (8, 1024, 64), (8, 1024, 64), radius=16)
def torch_window_attention(Q, K, V, *, radius):
    keys, values = (functional.pad(X, [0, 0, radius, radius]).unfold(1, 2 * radius + 1, 1) for X in (K, V))
    weights = torch.softmax((Q[..., None] * keys).sum(2) / Q.shape[2] ** 0.5, -1)
    return (weights[:, :, None] * values).sum(3)


@of.indexed("SparseProduct")
def sparse_product(values, rows, columns, X):
    e, c = of.indices(values.shape[0], X.shape[1])
    return of.scatter(values[e] * X[columns[e], c], (rows[e], c), X.shape)


@peer("SparseProduct", (200_000,), ids(10_000, 200_000), ids(10_000, 200_000), (10_000, 64))
def torch_sparse_product(values, rows, columns, X):
    return torch.zeros_like(X).index_add(0, rows, values[:, None] * X.index_select(0, columns))


@of.indexed("EdgeProduct")
def edge_product(X, rows, columns):
    e, c = of.indices(rows.shape[0], X.shape[1])
    return (X[rows[e], c] * X[columns[e], c]).sum(c).tensor(e)


@peer("EdgeProduct", (10_000, 64), ids(10_000, 200_000), ids(10_000, 200_000))
def torch_edge_product(X, rows, columns):
    return (X.index_select(0, rows) * X.index_select(0, columns)).sum(1)


@of.indexed("EmbeddingBag")
def embedding_bag(table, ids, weights):
    b, k, c = of.indices(*ids.shape, table.shape[1])
    return (weights[b, k] * table[ids[b, k], c]).sum(k).tensor(b, c)


@peer("EmbeddingBag", (20_000, 128), ids(20_000, 4096, 32), (4096, 32))
def torch_embedding_bag(table, ids, weights):
    return functional.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)


@of.indexed("ToneCurve")
def tone_curve(X, curve):
    n, c, y, x = of.indices(*X.shape)
    knots = neighbours(X[n, c, y, x] * (curve.shape[1] - 1))
    return sum(weight * curve.padded()[c, knot] for knot, weight in knots).tensor(n, c, y, x)


@peer("ToneCurve", uniform(2, 3, 512, 512), (3, 33))
def torch_tone_curve(X, curve):
    position, channel = X * (curve.shape[1] - 1), torch.arange(len(curve))[:, None, None]
    low = position.floor().long()
    return torch.lerp(curve[channel, low], curve[channel, low + 1], position - low)


@of.indexed("SoftHistogram")
def soft_histogram(X, *, bins):
    n, p, b = of.indices(*X.shape, bins)
    shares = [of.scatter(w, (n, at), (X.shape[0], bins), drop=True) for at, w in neighbours(X[n, p] * (bins - 1))]
    return sum(share[n, b] for share in shares).tensor(n, b)


@peer("SoftHistogram", uniform(4, 500_000), bins=64)
def torch_soft_histogram(X, *, bins):
    position = X * (bins - 1)
    low = position.floor().long()
    return X.new_zeros(len(X), bins).scatter_add(1, low, 1 - (position - low)).scatter_add(1, low + 1, position - low)


@of.indexed("GaussianSum")
def gaussian_sum(P, Q, weights):
    i, d, j = of.indices(*P.shape, Q.shape[0])
    return (np.exp(-((P[i, d] - Q[j, d]) ** 2).sum(d)) * weights[j]).sum(j).tensor(i)


@peer("GaussianSum", (3000, 3), (2500, 3), (2500,))
def torch_gaussian_sum(P, Q, weights):
    return (torch.exp(-((P[:, None] - Q) ** 2).sum(2)) * weights).sum(1)


@of.indexed("MaxPlusProduct")
def max_plus_product(A, B):
    i, k, j = of.indices(*A.shape, B.shape[1])
    return (A[i, k] + B[k, j]).max(k).tensor(i, j)


@peer("MaxPlusProduct", (256, 256), (256, 256))
def torch_max_plus_product(A, B):
    return (A[:, :, None] + B).amax(1)


@of.indexed("GatedAverage")
def gated_average(X, decay):
    n, t = of.indices(*X.shape)
    return of.scan(lambda h: decay[n, t] * h + (1 - decay[n, t]) * X[n, t], t).tensor(n, t)


@peer("GatedAverage", (4096, 256), uniform(4096, 256))
def torch_gated_average(X, decay):
    state, states = torch.zeros((), dtype=X.dtype), []
    for x, kept in zip(X.T.contiguous(), decay.T.contiguous()):
        states.append(state := kept * state + (1 - kept) * x)
    return torch.stack(states, 1)


@of.indexed("GatedNorm")
def gated_norm(X, gate, scale):
    n, c = of.indices(*X.shape)
    gated = X[n, c] * ops.Swish(gate[n, c])
    return (gated * scale[c] * ((gated**2).mean(c) + 1e-6) ** -0.5).tensor(n, c)


@peer("GatedNorm", (2048, 1024), (2048, 1024), (1024,))
def torch_gated_norm(X, gate, scale):
    return functional.rms_norm(X * functional.silu(gate), scale.shape, scale, 1e-6)


@of.indexed("BilinearPool")
def bilinear_pool(A, B):
    n, c, p, d = of.indices(*A.shape, B.shape[1])
    return (A[n, c, p] * B[n, d, p]).mean(p).tensor(n, c, d)


@peer("BilinearPool", (4, 256, 784), (4, 256, 784))
def torch_bilinear_pool(A, B):
    return A @ B.mT / A.shape[2]
