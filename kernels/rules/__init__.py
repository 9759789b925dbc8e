"""What the kernels of every device share: scalar rules as LLVM IR, and the layouts of some calls."""
