"""Quantized products and convolutions.

    product.py, microkernel.py   8-bit MatMul and Conv, with exact int32 sums
    small_weights.py             a faster microkernel for x86 without VNNI, where the weights are small enough
    winograd.py, depthwise.py    8-bit 3 x 3 layers, and 8-bit depthwise layers
    narrow_weights.py            MatMulNBits, which multiplies floats by weights of 4 or 8 bits

The words (panel, strip, MR, NR, K) are those of the float product, in `product/__init__.py`. A *word* is 32 bits.
"""
