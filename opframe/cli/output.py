"""Writing to the terminal. Whatever a name holds, it is shown as text: never markup, never an escape."""

import sys
from collections.abc import Iterable, Sequence

from opframe.graph.printing import printable


def say(text: object = "", *, error: bool = False) -> None:
    print("\n".join(map(printable, str(text).split("\n"))), file=sys.stderr if error else sys.stdout, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # In a pipe a row stays on one line, for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
