"""`of.compile`."""

from opframe.graph.net import Net
from opframe.runtime.compiled import Compiled


def compile(net: Net, device: str = "cpu", *, optimize: bool = True, check_finite: bool = False) -> Compiled:
    """A function `run(feeds, fetch=(), stream=None)` that gives the net's outputs and applies its updates.

    `optimize=False` runs the ops exactly as they were written. So does `check_finite`, which also raises
    `NonFiniteError` at the first op that gives a NaN or an infinity.
    """
    return Compiled(net, device, optimize, check_finite)
