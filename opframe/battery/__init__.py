"""The test battery that a schema implies.

A *case* is one call of an op, and a *trial* is a case with its data and its right results. A *property* is a function
that takes a trial and raises `Fault` if the op is wrong. The modules are best read in this order:

    checking, run, report          `of.check`, which takes the cases through the properties, and what it prints
    generation, styles, variants   choosing the cases
    sketch, solver                 making one valid call from the schema alone
    data, trial, oracle            a case's values, its right results, and what rounding may excuse
    properties                     the list of properties; they are in forward, gradients, facts, overflow, races
                                   and refusals, and `guards` runs a single kernel for them
    shrinking                      making a failing case small
    worker, shipping               the other process, in which a kernel may crash or hang
"""
