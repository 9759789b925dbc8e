"""What every device does to a loop before it generates code. In the order in which a loop meets them:

    checking                 refuses a call in which the rule would read or write outside a tensor
    simplifying, gathering   rewrite the outputs: scatters become gathers, and small tensors are inlined
    stages                   divides the outputs into *stages*, each of which fills some arrays from others
    loads                    turns each read by axes into a load from a position in memory
    tables                   picks the values of a stage that are computed ahead and kept

`costs` has the estimates by which they choose.
"""
