"""The matrix-multiply engine, which MatMul, FC and the dense convolutions run on."""
