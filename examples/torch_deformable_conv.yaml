DeformedWindows:
  doc: The 3 x 3 window around each pixel, with every tap moved by its own offset and read bilinearly.
  types: {T: float}
  inputs:
    X: T[N, C, H, W]
    offsets: {type: "T[N, 18, H, W]", doc: "In pixels: down and then right, for each of the nine taps."}
  outputs:
    windows: T[N, C * 9, H, W]
  ordered: [X, offsets, windows]
  linear: [X]
