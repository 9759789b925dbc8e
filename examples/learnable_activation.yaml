Snake:
  doc: "`X + sin(alpha * X)**2 / alpha`, an activation for periodic signals. `alpha` broadcasts, and is not 0."
  types: {T: float}
  inputs:
    X: T
    alpha: {type: T, domain: {min: 0.5, max: 3}}
  outputs:
    Y: T
