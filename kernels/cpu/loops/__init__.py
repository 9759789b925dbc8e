"""The CPU's code generator for loops: it chooses a schedule for each stage, and writes it as LLVM IR."""
