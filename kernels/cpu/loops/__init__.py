"""The CPU's code generator for loops. It chooses a schedule for each stage, and writes that as LLVM IR.

A stage becomes a *kernel*, which threads run block by block. In each block it runs a few *nests* of loops in turn.

    planning     the way in: it picks kernels for a call's sizes, and makes the steps that run them
    scheduling   tries each of `layouts` for a stage's arrays, and keeps the quickest
    kernels      builds one kernel, with `nests` to choose each nest's order, vectors and tile
    blocks       sizes the blocks for a call
    compiling    writes a kernel as a task, with `writing` for its nests

`levels`, `memory`, `functions` and `code` are what `writing` emits with.
"""
