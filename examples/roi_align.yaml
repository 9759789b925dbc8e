RoIAlign:
  doc: >-
    Pool each box of an image into `height` by `width` bins, each the mean of a grid of bilinear samples.
    Pixel centres lie at half-integers. A sample more than half a pixel outside the image is 0.
  types: {T: float, I: [int64, int32]}
  inputs:
    X: T[N, C, H, W]
    boxes: {type: "T[R, 4]", domain: {min: -2, max: 12}, doc: "Left, top, right and bottom."}
    images: {type: "I[R]", values: {min: 0, below: N}, doc: The image that each box lies in.}
  outputs:
    Y: T[R, C, height, width]
  ordered: [X, Y]
  attrs:
    height: {type: int, default: 1, min: 1}
    width: {type: int, default: 1, min: 1}
    samples: {type: int, default: 2, min: 1, max: 16, doc: Samples in a bin along each axis.}
    scale: {type: float, default: 1, min: 0, doc: Multiplies the boxes.}
  require:
    - H >= 1
    - W >= 1
  linear: [X]
