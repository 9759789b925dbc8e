"""A net as a table of ops, shapes, parameters and FLOPs."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opframe.errors import ShapeError
from opframe.graph.control import bodies_of
from opframe.graph.core import NetCore
from opframe.graph.nodes import Blob, Op
from opframe.graph.state import Param
from opframe.schema.growth import roughly
from opframe.schema.inference import flops
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import TensorType, is_float

_WIDEST_COLUMN = 64  # a longer cell pushes out its own row only, so the table's length stays linear
_LONGEST_SIZE, _LONGEST_COUNT, _LEGEND_WIDTH = 24, 40, 100
_MOST_NAMES = 20


class Cost(NamedTuple):
    op: Op
    parameters: int  # elements of the params that no earlier op reads
    flops: Dim | None  # None for a symbolic count past the limits of a size


def printable(text: str) -> str:
    """Escape control characters, and others that cannot be seen, as Python does."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def costs(net: NetCore) -> list[Cost]:
    counted: set[Blob] = set()
    rows = []
    for op in net._ops:
        params = {blob for blob in op.inputs if blob is not None and isinstance(blob._held, Param)} - counted
        counted |= params
        try:
            work = flops(op._schema, op._typed)
        except ShapeError:
            work = None
        rows.append(Cost(op, _elements(params), work))
    return rows


def total_flops(rows: Iterable[Cost]) -> Dim | None:
    counts = Counter(row.flops for row in rows)
    try:
        return None if None in counts else sum(work * count for work, count in counts.items() if work is not None)
    except ShapeError:
        return None


def total_parameters(net: NetCore, only_trainable: bool = False) -> int:
    return _elements(
        net.blobs[name] for name, cell in net.params._cells.items() if cell.trainable or not only_trainable
    )


def table(net: NetCore) -> str:
    rows, aliases = costs(net), _Aliases(net)
    lines = [("op", "name", "shape", "parameters", "FLOPs"), *_lines(net, rows, aliases)]
    parameters, trainable = total_parameters(net), total_parameters(net, only_trainable=True)
    totals = [
        f"{len(rows):,} op{'s' * (len(rows) != 1)}",
        f"{parameters:,} parameters" + (f" ({trainable:,} trainable)" if trainable != parameters else ""),
        f"{_count(total_flops(rows))} FLOPs",
    ]
    summary = f"{printable(str(net.name))}: {', '.join(totals)}"
    return "\n".join([*_aligned(lines, numeric=(3, 4)), *aliases.legend(), *_frozen_or_trainable(net), summary])


def _frozen_or_trainable(net: NetCore) -> list[str]:
    """The lines that name the params that never change, or the trainable ones if they are fewer."""
    cells = {name: cell for name, cell in net.params._cells.items() if is_float(cell.type.dtype)}
    trainable = [name for name, cell in cells.items() if cell.trainable]
    frozen = [name for name, cell in cells.items() if not cell.trainable and net._blobs[name] not in net._updates]
    label, names = ("trainable", trainable) if len(trainable) < len(frozen) else ("frozen", frozen)
    rest = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    text = f"{label}: {', '.join(map(printable, names[:_MOST_NAMES]))}{rest}" if names else ""
    return textwrap.wrap(text, _LEGEND_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


class _Aliases:
    """Short names for long symbolic sizes, which a legend defines once."""

    def __init__(self, net: NetCore) -> None:
        self._names: dict[Dim, str] = {}
        self._free = (name for k in itertools.count(1) if (name := f"S{k}") not in net._size_names)

    def text_of(self, tensor: TensorType) -> str:
        for size in tensor.shape:
            if isinstance(size, Size) and len(str(size)) > _LONGEST_SIZE and not str(size).isidentifier():
                self._names[size] = self._names.get(size) or next(self._free)
        return f"{tensor.dtype.name}[{', '.join(self._names.get(size) or str(size) for size in tensor.shape)}]"

    def legend(self) -> list[str]:
        definitions = (f"{name} = {size}" for size, name in self._names.items())
        return [line for text in definitions for line in textwrap.wrap(text, _LEGEND_WIDTH, subsequent_indent="    ")]


def _lines(net: NetCore, rows: Sequence[Cost], aliases: _Aliases) -> list[tuple[str, ...]]:
    lines: list[tuple[str, ...]] = [("input", name, aliases.text_of(x.type), "", "") for name, x in net.inputs.items()]
    for op, parameters, work in rows:
        first, *others = op.outputs
        counts = ["" if count == 0 else _count(count) for count in (parameters, work)]
        lines.append((op.type, first.name, aliases.text_of(first.type), *counts))
        lines += [("", blob.name, aliases.text_of(blob.type), "", "") for blob in others]
        for role, body in bodies_of(op).items():
            lines.append((f"  {role}:", "", "", "", ""))
            lines += [(f"    {kind}", *rest) for kind, *rest in _lines(body.net, costs(body.net), aliases)]
    return lines + [("output", name, aliases.text_of(blob.type), "", "") for name, blob in net.outputs.items()]


def _elements(blobs: Iterable[Blob]) -> int:
    return sum(size for blob in blobs if isinstance(size := blob.size, int))  # a param has no symbolic size


def _count(value: Dim | None) -> str:
    if isinstance(value, Size) and len(str(value)) > _LONGEST_COUNT:
        return roughly(value)
    return "?" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _aligned(lines: Sequence[Sequence[str]], numeric: Sequence[int]) -> list[str]:
    cells = [[printable(cell) for cell in line] for line in lines]
    widths = [max(len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    pads = [str.rjust if column in numeric else str.ljust for column in range(len(widths))]
    return ["  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths)).rstrip() for line in cells]
