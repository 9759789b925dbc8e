"""Calling a rule on traced values, and pointing at its author's line when something goes wrong."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from opframe.errors import Error, SchemaError
from opframe.loops import functions, nodes  # noqa: F401  (importing `functions` teaches values NumPy's functions)
from opframe.loops.loop import Formula, operands_of
from opframe.loops.nodes import Node
from opframe.loops.tensors import is_authors
from opframe.loops.values import Trace, Value, as_node, current_trace
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import DType, is_float

MOST_NODES = 20_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def own_float(dtypes: Sequence[DType]) -> DType:
    """The float in which a rule computes when no operand is one: its widest float input, or else float64."""
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    return np.result_type(np.float32, *floats) if floats else np.dtype(np.float64)


@contextlib.contextmanager
def tracing(trace: Trace, op: str = "") -> Iterator[None]:
    """Make `trace` current while a rule runs. With `op`, any exception leaves as an `of.Error` with the rule's line."""
    outer = current_trace.set(trace)
    try:
        yield
    except Exception as error:
        if not op:
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_authors(frame.filename)]
        frames = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, contextlib.__file__))]
        line = "".join(f"\n  in the rule at {os.path.basename(f.filename)}:{f.lineno}: {f.line}" for f in frames[-1:])
        if not isinstance(error, Error):
            raise SchemaError(f"{op}: its rule raised {type(error).__name__}: {error}{line}") from error
        # A ShapeError gets the op's name from the call that it refuses.
        error.args = (f"{op}: {error}{line}" if isinstance(error, SchemaError) else f"{error}{line}",)
        raise
    finally:
        current_trace.reset(outer)


def refuse_oversized(roots: Sequence[Node]) -> None:
    if (count := len(nodes.walk(roots))) > MOST_NODES:
        raise SchemaError(
            f"its rule has {count} operations, past the limit of {MOST_NODES}; Python's loops are unrolled, "
            "so loop with of.indices"
        )


def trace(
    rule: Callable[..., object], dtypes: Sequence[npt.DTypeLike], *results: npt.DTypeLike, op: str = ""
) -> Formula:
    """The formula of a pointwise rule on operands of these dtypes. Its results are cast to `results`, if given."""
    operand_dtypes = tuple(np.dtype(dtype) for dtype in dtypes)
    with tracing(Trace(own_float(operand_dtypes)), op):
        values = as_tuple(rule(*map(Value, operands_of(operand_dtypes))))
        if results and len(values) != len(results):
            raise SchemaError(f"its rule gives {len(values)} results, for {len(results)} outputs")
        found = [as_node(value, np.dtype(results[k]) if results else None) for k, value in enumerate(values)]
        refuse_oversized(found)
    return Formula(tuple(found), operand_dtypes)
