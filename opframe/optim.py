"""Optimizers. Each appends backward ops, its state and the updates to the net of a loss."""

import math
import numbers
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from opframe.errors import GradientError, GraphError
from opframe.grad.backward import backward
from opframe.graph.nodes import Blob, listed
from opframe.graph.state import Param
from opframe.schema.tensor import HALVES, is_float

__all__ = ["adam", "adamw", "sgd"]

_CLIP_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_
_Scale = TypeVar("_Scale", bound=float | Blob)


def sgd(
    loss: Blob,
    lr: float | Blob,
    *,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    params: Iterable[Blob | str] | None = None,
    clip_norm: float | None = None,
) -> None:
    """Gradient descent: `velocity = momentum * velocity + gradient`, and `param -= lr * velocity`.

    `lr` may be a scalar blob, such as an input. `weight_decay * param` is added to the gradient. `params`
    defaults to the trainable ones that the loss varies with and that have no update yet. With `clip_norm`,
    the gradients are first scaled down together, so that the 2-norm of them all is at most that.
    """
    _check(loss, lr, clip_norm, momentum=(momentum, 1), weight_decay=(weight_decay, math.inf))
    with loss.net._all_or_nothing():
        for param, step in _gradients(loss, params, weight_decay, clip_norm):
            if momentum:
                velocity = _state(param, "velocity")
                step = momentum * velocity + step
                loss.net.update(velocity, step)
            _descend(param, _cast_like(step, lr) * step)


def adam(
    loss: Blob,
    lr: float | Blob = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    params: Iterable[Blob | str] | None = None,
    clip_norm: float | None = None,
) -> None:
    """Adam, with bias correction. `lr`, `weight_decay`, `params` and `clip_norm` are as in `sgd`."""
    _adam(loss, lr, betas, epsilon, weight_decay, params, clip_norm, is_decoupled=False)


def adamw(
    loss: Blob,
    lr: float | Blob = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    params: Iterable[Blob | str] | None = None,
    clip_norm: float | None = None,
) -> None:
    """Adam whose weight decay stays out of the gradient: each step also takes off `lr * weight_decay * param`."""
    _adam(loss, lr, betas, epsilon, weight_decay, params, clip_norm, is_decoupled=True)


def _adam(
    loss: Blob,
    lr: float | Blob,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
    params: Iterable[Blob | str] | None,
    clip_norm: float | None,
    is_decoupled: bool,
) -> None:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise GraphError(f"betas must be two numbers, but is {betas!r}")
    first, second = betas
    limits = {"betas[0]": (first, 1), "betas[1]": (second, 1), "epsilon": (epsilon, math.inf)}
    _check(loss, lr, clip_norm, weight_decay=(weight_decay, math.inf), **limits)
    net = loss.net
    with net._all_or_nothing():
        gradients = _gradients(loss, params, 0 if is_decoupled else weight_decay, clip_norm)
        steps = net.param(net._fresh_name("adam.steps"), np.float64(0), trainable=False)
        net.update(steps, count := steps + 1)
        rate, debias = _cast_like(steps, lr) / (1 - first**count), 1 / net._add("Sqrt", [1 - second**count])
        decay = _cast_like(steps, lr) * weight_decay if is_decoupled and weight_decay else None
        for param, gradient in gradients:
            mean, square = _state(param, "mean"), _state(param, "square")
            net.update(mean, new_mean := first * mean + (1 - first) * gradient)
            net.update(square, new_square := second * square + (1 - second) * gradient * gradient)
            spread = net._add("Sqrt", [new_square]) * _cast_like(gradient, debias) + epsilon
            step = _cast_like(gradient, rate) * new_mean / spread
            _descend(param, step if decay is None else step + _cast_like(gradient, decay) * _wide(param))


def _check(loss: object, lr: object, clip_norm: object, **limited: tuple[object, float]) -> None:
    """Refuse bad arguments. Each of `limited` is a value, and the bound that it must lie below."""
    if not isinstance(loss, Blob) or any(size != 1 for size in loss.shape):
        raise GradientError(f"an optimizer needs a scalar blob as its loss, but is given {loss!r:.80}")
    if not isinstance(lr, Blob):
        limited["lr"] = lr, math.inf
    elif loss.net._check_own(lr, "lr").shape != () or not is_float(lr.dtype):
        raise GraphError(f"lr must be a float or a scalar float blob, but is {lr.type}")
    if clip_norm is not None:
        limited["clip_norm"] = clip_norm, math.inf
    for name, (value, bound) in limited.items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < bound:
            raise GraphError(f"an optimizer needs 0 <= {name} < {bound}, but {name} = {value!r}")


def _gradients(
    loss: Blob, chosen: Iterable[Blob | str] | None, weight_decay: float, clip_norm: float | None
) -> list[tuple[Blob, Blob]]:
    """Append the gradients, clipped and with weight decay, and give each beside its param."""
    net = loss.net
    if chosen is None:
        trainable = [net._blobs[name] for name, cell in net.params._cells.items() if cell.trainable]
        params = [blob for blob in trainable if blob not in net._updates]
    else:
        params = list(dict.fromkeys(map(net._find_param, listed(chosen))))
        if others := [blob.name for blob in params if not isinstance(blob._held, Param)]:
            raise GraphError(f"only params can be trained, and {others[0]!r} is not one")
    found = [(param, _wide(g)) for param, g in zip(params, backward([loss], params, [None])) if g is not None]
    if not found:
        raise GradientError(f"the loss {loss.name!r} does not vary with any param that is left to train")
    if clip_norm is not None:
        scale = _clipping_scale([g for _, g in found], clip_norm)
        found = [(param, g * _cast_like(g, scale)) for param, g in found]
    return [(param, g + weight_decay * _wide(param) if weight_decay else g) for param, g in found]


def _clipping_scale(gradients: list[Blob], clip_norm: float) -> Blob:
    net, widest = gradients[0].net, max(gradients, key=lambda gradient: gradient.dtype.itemsize)
    squares = [net._add("Reshape", [_cast_like(widest, net._add("ReduceSum", [g * g]))], shape=(1,)) for g in gradients]
    norm = net._add("Sqrt", [net._add("ReduceSum", [net._add("Concat", squares, axis=0)], keepdims=False)])
    scale: Blob = net._add("Min", [clip_norm / (norm + _CLIP_EPSILON), 1])
    return scale


def _wide(blob: Blob) -> Blob:
    """Cast 16-bit floats to float32 for a step. In float16, epsilon and the square of a small gradient would be 0."""
    return blob.astype(np.float32) if blob.dtype in HALVES else blob


def _descend(param: Blob, step: Blob) -> None:
    param.net.update(param, _cast_like(param, _wide(param) - step))


def _state(param: Blob, role: str) -> Blob:
    """Add a tensor of zeros that the optimizer keeps for this param, such as `w.velocity`."""
    net, name = param.net, f"{param.name}.{role}"
    zeros = np.zeros_like(net.params[param.name], np.float32 if param.dtype in HALVES else None)
    return net.param(net._fresh_name(name) if name in net._blobs else name, zeros, trainable=False)


def _cast_like(model: Blob, value: _Scale) -> _Scale | Blob:
    """Cast a blob to the model's dtype. A number needs no cast, since it takes the dtype of the blob beside it."""
    return value.astype(model.dtype) if isinstance(value, Blob) else value
