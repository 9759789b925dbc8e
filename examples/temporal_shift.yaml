TemporalShift:
  doc: In each clip, the first `fold` channels come from the next frame, and the next `fold` from the one before.
  types: {T: float}
  inputs:
    X: T[frames, C, *S]
  outputs:
    Y: T[frames, C, *S]
  ordered: [X, Y]
  attrs:
    clip: {type: int, min: 1, doc: Frames in a clip.}
    fold: {type: int, default: 1, min: 0, doc: Channels that move each way.}
  require:
    - frames % clip == 0
    - 2 * fold <= C
