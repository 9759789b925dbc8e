"""`of.compile`, which joins the passes to the runtime."""

from opframe.graph.net import Net
from opframe.passes.pipeline import optimise
from opframe.runtime import plan
from opframe.runtime.compiled import Compiled

plan.optimisers.append(optimise)


def compile(net: Net, device: str = "cpu", *, optimize: bool = True, check_finite: bool = False) -> Compiled:
    """A function `run(feeds, fetch=(), stream=None)` that gives the net's outputs and applies its updates.

    `optimize=False` runs the ops exactly as they were written. So does `check_finite`, which also raises
    `NonFiniteError` at the first op that gives a NaN or an infinity.
    """
    return Compiled(net, device, optimize, check_finite)
