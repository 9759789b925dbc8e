"""The temporal shift of video nets, as docs/tutorial.md builds it.

Check it with `opframe check --plugin examples/temporal_shift.py`.
"""

import math
from pathlib import Path

import numba
import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_name("temporal_shift.yaml"))


@of.reference("TemporalShift")
def reference(X, *, clip, fold, reverse):
    clips = X.reshape(len(X) // clip, clip, *X.shape[1:])
    ahead, behind = slice(0, fold), slice(fold, 2 * fold)
    if reverse:
        ahead, behind = behind, ahead
    Y = clips.copy()
    Y[:, :, : 2 * fold] = 0
    Y[:, :-1, ahead] = clips[:, 1:, ahead]
    Y[:, 1:, behind] = clips[:, :-1, behind]
    return Y.reshape(X.shape)


@numba.njit(nogil=True)
def shift(x, y, clip, fold, direction):
    frames, channels, pixels = x.shape
    for frame in range(frames):
        for channel in range(channels):
            step = direction if channel < fold else -direction if channel < 2 * fold else 0
            target = y[frame, channel]
            if 0 <= frame % clip + step < clip:
                source = x[frame + step, channel]
                for pixel in range(pixels):
                    target[pixel] = source[pixel]
            else:
                target[:] = 0


@of.kernel("TemporalShift", device="cpu", order="NCHW")
def kernel(X, Y, *, clip, fold, reverse):
    shape = (*X.shape[:2], math.prod(X.shape[2:]))
    shift(X.reshape(shape), Y.reshape(shape), clip, fold, -1 if reverse else 1)


if __name__ == "__main__":
    video = np.arange(1.0, 13.0).reshape(4, 3)
    print(of.ops.TemporalShift(video, clip=4))
    print(of.gradcheck(lambda x: of.ops.TemporalShift(x, clip=4), video))
