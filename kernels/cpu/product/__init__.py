"""The matrix product that MatMul, FC and the dense convolutions run on. It is organised as BLIS is.

    result[batch, row, column] = sum over k of left[batch, row, k] * right[batch, k, column]

Five loops go round a microkernel, which keeps an MR x NR *tile* of the result in registers:

    5th and 3rd loops  *items* of NC columns by MC rows, shared among the threads    `multiply_blocks`
    4th loop           blocks of KC terms of the sum, so that KC x NR fits in L1     `_loop_over_k`
    2nd loop           *panels* of NR columns, packed as K rows of NR elements       `_loop_over_panels`
    1st loop           tiles of MR rows, which together are a *strip*                `strip_routine`

Unlike BLIS, it does not pack the left operand, but reads its rows through a table of offsets. The rows and K may each
be several strided axes, so the windows of a convolution need no column buffer (im2col). Only a transposed left operand
is first copied, block by block, into a thread's scratch. That is called *staging*.

The loops assume this about strides, which count elements:

    left operand   Any strides will do, but K is fastest when it falls into long *runs* of adjacent elements.
    right operand  Either its columns are adjacent, or all of K is. Packing reads no other layout.
    result, bias   Their columns are adjacent. An addend lies as the result does.

A *routine* is a task that is compiled on its own and that other tasks call by its address.

The order of every sum follows from the shapes alone. The threads only decide who computes which element.
"""
