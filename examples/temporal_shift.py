"""The temporal shift of video nets, as docs/tutorial.md builds it.

Check it with `opframe check --plugin examples/temporal_shift.py`.
"""

from pathlib import Path

import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_name("temporal_shift.yaml"))


@of.indexed("TemporalShift")
def temporal_shift(X, *, clip, fold):
    frame, c, *pixel = of.indices(*X.shape)
    step = np.where(c < fold, 1, np.where(c < 2 * fold, -1, 0))
    time = frame % clip + step
    value = np.where((time >= 0) & (time < clip), X.padded()[frame + step, c, *pixel], 0)
    return value.tensor(frame, c, *pixel)


if __name__ == "__main__":
    video = np.arange(1.0, 13.0).reshape(4, 3)
    print(of.ops.TemporalShift(video, clip=4))
    print(of.gradcheck(lambda x: of.ops.TemporalShift(x, clip=4), video))
