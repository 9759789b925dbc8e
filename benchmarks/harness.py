"""How the benchmarks report: the machine, and a table of the results."""

from collections.abc import Iterable, Sequence

import llvmlite.binding as llvm


def machine(threads: int) -> str:
    features = llvm.get_host_cpu_features()
    found = [name for name in ("avx2", "avx512f", "avx512vnni", "avxvnni", "neon") if features.get(name)]
    return f"{llvm.get_host_cpu_name()} ({', '.join(found)}), {threads} threads"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, so that it can go into the docs as it is."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in row) + " |", flush=True)
