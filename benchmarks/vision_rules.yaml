Correlation:
  doc: The cost volume of optical flow nets.
  types: &float {T: float}
  inputs: {A: "T[N, C, H, W]", B: "T[N, C, H, W]"}
  outputs: {Y: T}
  ordered: [A, B, Y]
  attrs:
    radius: {type: int, min: 0, max: 8}

DeformColumns:
  doc: Im2Col of a 3 x 3 window whose taps move by `offset`, y first, and are scaled by `mask`.
  types: *float
  inputs: {X: "T[N, C, H, W]", offset: "T[N, 9, 2, H, W]", mask: "T[N, 9, H, W]"}
  outputs: {Y: T}
  ordered: [X, Y]

BoxPool:
  doc: Each image's boxes of left, top, right and bottom, pooled to `size` by `size`; zeros outside.
  types: *float
  inputs: {X: "T[N, C, H, W]", boxes: "T[N, R, 4]"}
  outputs: {Y: T}
  attrs:
    size: {type: int, min: 1, max: 16}
    samples: {type: int, min: 1, max: 4}

BilateralSlice:
  doc: HDRNet's slicing. The grid is read trilinearly at each pixel's place and its guide in [0, 1).
  types: *float
  inputs: {grid: "T[N, C, D, h, w]", guide: "T[N, H, W]"}
  outputs: {Y: T}

SelectiveScan:
  doc: Mamba's recurrence.
  types: *float
  inputs: {u: "T[N, L, D]", delta: "T[N, L, D]", A: "T[D, S]", B: "T[N, L, S]", C: "T[N, L, S]"}
  outputs: {Y: T}

SegmentSoftmax:
  doc: Graph attention. A softmax of `scores` over the edges that share a target.
  types: *float
  inputs:
    scores: T[E, heads]
    target: {type: "int64[E]", domain: {min: 0, below: nodes}}
  outputs: {Y: T}
  attrs:
    nodes: {type: size, min: 1}

Splat:
  doc: Forward warping. Each pixel is added bilinearly where `flow`, y first, takes it.
  types: *float
  inputs: {X: "T[N, C, H, W]", flow: "T[N, 2, H, W]"}
  outputs: {Y: T}
  ordered: [X, flow, Y]

NearestDistance:
  doc: Half of the chamfer distance. From each point of P to the nearest of Q, squared.
  types: *float
  inputs: {P: "T[N, p, D]", Q: "T[N, q, D]"}
  outputs: {Y: T}
