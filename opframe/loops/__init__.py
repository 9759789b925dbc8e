"""The loop IR: what a pointwise or indexed rule computes, as a graph that can be differentiated, run and compiled.

The modules are best read in this order:

    nodes, primitives             the IR itself
    values, tensors               the objects that a rule computes with, whose operators record nodes
    functions, elementary         NumPy's functions on those objects
    tracing, rules, loop          calling an op's rule on them, and the `Loop` that comes out
    places, rewriting             analysing and transforming nodes
    derivatives, differentiation  the gradient of a loop, which `gradients` wraps in an op
    interpreter                   running a loop in NumPy

The code generators are in `kernels/loops` and in the `loops` package of each device.
"""
