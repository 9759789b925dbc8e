HeatStep:
  doc: One explicit step of the heat equation on a grid, with a conductivity at each cell and zeros outside.
  types: &float {T: float}
  inputs: {U: "T[D, H, W]", conductivity: "T[D, H, W]"}
  outputs: {Y: T}

BilateralFilter:
  doc: A mean over a window, weighted by how near each neighbour is in value.
  types: *float
  inputs: {X: "T[N, C, H, W]"}
  outputs: {Y: T}
  ordered: [X, Y]
  attrs: &window
    radius: {type: int, min: 0, max: 3}

Dilation:
  doc: Greyscale dilation by a learnt structuring element for each channel.
  types: *float
  inputs: {X: "T[N, C, H, W]", element: "T[C, 2 * radius + 1, 2 * radius + 1]"}
  outputs: {Y: T}
  ordered: [X, Y]
  attrs: *window

Involution:
  doc: A 3 x 3 filter of its own at each pixel, shared by the channels.
  types: *float
  inputs: {X: "T[N, C, H, W]", filters: "T[N, 9, H, W]"}
  outputs: {Y: T}
  ordered: [X, filters, Y]

WindowAttention:
  doc: Each position attends to those within `radius` of it. Keys and values are 0 outside.
  types: *float
  inputs: {Q: "T[N, L, D]", K: "T[N, L, D]", V: "T[N, L, D]"}
  outputs: {Y: T}
  attrs:
    radius: {type: int, min: 0, max: 32}

SparseProduct:
  doc: A sparse square matrix, given by coordinates, times a dense one.
  types: *float
  inputs:
    values: T[E]
    rows: &node {type: "int64[E]", domain: {min: 0, below: N}}
    columns: *node
    X: T[N, C]
  outputs: {Y: T}

EdgeProduct:
  doc: The dot product of the features at the two ends of each edge.
  types: *float
  inputs: {X: "T[N, C]", rows: *node, columns: *node}
  outputs: {Y: T}

EmbeddingBag:
  doc: A weighted sum of rows of a table.
  types: *float
  inputs:
    table: T[N, C]
    ids: {type: "int64[B, K]", domain: {min: 0, below: N}}
    weights: T[B, K]
  outputs: {Y: T}

ToneCurve:
  doc: Each value in [0, 1) is looked up in its channel's curve, between two knots.
  types: *float
  inputs: {X: "T[N, C, H, W]", curve: "T[C, K]"}
  outputs: {Y: T}
  ordered: [X, Y]

SoftHistogram:
  doc: Each value in [0, 1) is shared between its two nearest bins.
  types: *float
  inputs: {X: "T[N, P]"}
  outputs: {Y: T}
  attrs:
    bins: {type: int, min: 2}

GaussianSum:
  doc: At each point of P, the sum of Gaussians around the points of Q.
  types: *float
  inputs: {P: "T[M, D]", Q: "T[N, D]", weights: "T[N]"}
  outputs: {Y: T}

MaxPlusProduct:
  doc: The matrix product of the tropical semiring.
  types: *float
  inputs: {A: "T[M, K]", B: "T[K, N]"}
  outputs: {Y: T}

GatedAverage:
  doc: A moving average along the last axis, whose decay is given for each step.
  types: *float
  inputs: {X: "T[N, L]", decay: "T[N, L]"}
  outputs: {Y: T}

GatedNorm:
  doc: RMS normalisation of `X` times the SiLU of `gate`.
  types: *float
  inputs: {X: "T[N, C]", gate: "T[N, C]", scale: "T[C]"}
  outputs: {Y: T}

BilinearPool:
  doc: The mean outer product of two feature maps, which is a matrix product.
  types: *float
  inputs: {A: "T[N, C, P]", B: "T[N, D, P]"}
  outputs: {Y: T}
