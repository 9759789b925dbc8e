"""What GridSample's modes mean."""

SIDES = {"nearest": 1, "linear": 2, "cubic": 4}  # the taps along one axis
CUBIC_SHAPE = -0.75  # the coefficient of Keys' kernel
