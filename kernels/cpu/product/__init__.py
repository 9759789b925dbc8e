"""The matrix product that MatMul, FC and the dense convolutions run on. It is organised as BLIS is.

    result[batch, row, column] = sum over K of left[batch, row, k] * right[batch, k, column]

Five loops go round a microkernel, which keeps an MR x NR tile of the result in registers:

    5th and 3rd loops  items of NC columns by MC rows, shared among the threads    `multiply_blocks`
    4th loop           blocks of KC of the sum, so that a panel's part fits L1     `_loop_over_k`
    2nd loop           panels of NR columns, packed with each k after the last     `_loop_over_panels`
    1st loop           tiles of MR rows                                            `strip_routine`

Unlike BLIS, it does not pack the left operand, but reads its rows through a table of offsets. Rows and K may each be
several strided axes, so a convolution's windows need no column buffer. Only a transposed left operand is copied.

The order of every sum follows from the shapes alone; the threads only decide who computes which element.
"""
