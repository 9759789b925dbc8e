"""RoIAlign as one indexed rule, which gives its kernels and its gradients for the image and the boxes.

Check it with `opframe check --plugin examples/roi_align.py`.
"""

from pathlib import Path

import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_name("roi_align.yaml"))


def neighbours(start, end, fraction, size):
    """Along one axis: the two pixels around a sample, each with its weight."""
    point = start - 0.5 + (end - start) * fraction
    inside = (point >= -1) & (point <= size)  # false for NaN
    point = np.clip(np.where(inside, point, 0), 0, size - 1)
    low = point.astype("int64")
    return (low, inside * (1 - (point - low))), (np.minimum(low + 1, size - 1), inside * (point - low))


@of.indexed("RoIAlign")
def roi_align(X, boxes, images, *, height, width, samples, scale):
    r, c, y, x, i, j = of.indices(boxes.shape[0], X.shape[1], height, width, samples, samples)
    left, top, right, bottom = (boxes[r, side] * scale for side in range(4))
    rows = neighbours(top, bottom, (y + (i + 0.5) / samples) / height, X.shape[2])
    columns = neighbours(left, right, (x + (j + 0.5) / samples) / width, X.shape[3])
    sample = sum(wy * wx * X.padded()[images[r], c, row, column] for row, wy in rows for column, wx in columns)
    return sample.mean(i, j).tensor(r, c, y, x)


if __name__ == "__main__":
    ramp = np.arange(64.0).reshape(1, 1, 8, 8)
    boxes, images = np.array([[1.2, 1.1, 5.0, 5.0], [2.0, 0.5, 7.3, 4.0]]), np.array([0, 0])
    print(of.ops.RoIAlign(ramp, boxes, images, height=2, width=2))
    print(of.gradcheck(lambda x, corners: of.ops.RoIAlign(x, corners, images, height=2, width=2), ramp, boxes))
