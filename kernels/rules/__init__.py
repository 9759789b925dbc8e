"""What the kernels of every device share: the loop IR's primitives as LLVM IR, and arithmetic on layouts."""
