"""The code generator that runs every loop on CUDA.

`planning` is the way in. It has `lowering` divide a loop into stages, and `scheduling` make a `GridKernel` of each.
`teams` and `vectors` choose how threads share the work at the call's sizes. `running` and `scopes` are the code that
the threads run: they walk the kernel's nodes in the kernel language, and so emit its IR.
"""
