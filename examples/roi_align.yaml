RoIAlign:
  doc: >-
    Pool each box of an image into `height` by `width` bins, each the mean of a grid of bilinear samples.
    Pixel centres lie at half-integers. A sample more than half a pixel outside the image is 0.
  types: &types {T: float, I: [int64, int32]}
  inputs:
    X: T[N, C, H, W]
    boxes: &boxes {type: "T[R, 4]", domain: {min: -2, max: 12}, doc: "Left, top, right and bottom."}
    images: &images {type: "I[R]", values: {min: 0, below: N}, doc: The image that each box lies in.}
  outputs:
    Y: T[R, C, height, width]
  ordered: [X, Y]
  attrs: &attrs
    height: {type: int, default: 1, min: 1}
    width: {type: int, default: 1, min: 1}
    samples: {type: int, default: 2, min: 1, max: 16, doc: Samples in a bin along each axis.}
    scale: {type: float, default: 1, min: 0, doc: Multiplies the boxes.}
  require: &not_flat
    - H >= 1
    - W >= 1
  linear: [X]
  gradient:
    X: RoIAlignGradient(dY, boxes, images, X)
    boxes: none

RoIAlignGradient:
  doc: Add each bin of `dY` to the pixels that RoIAlign would read for it.
  types: *types
  inputs:
    dY: T[R, C, height, width]
    boxes: *boxes
    images: *images
    like: {type: "T[N, C, H, W]", shape_only: true}
  outputs:
    dX: T[N, C, H, W]
  ordered: [dY, like, dX]
  attrs: *attrs
  require: *not_flat
  linear: [dY]
  gradient:
    dY: RoIAlign(ddX, boxes, images)
    boxes: none
