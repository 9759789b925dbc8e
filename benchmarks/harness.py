"""What the benchmarks share: fair timing of contenders in one run, and a table of the results."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import llvmlite.binding as llvm

# Long enough for one contender's spinning threads to go to sleep before the next is timed.
SETTLE_SECONDS = 0.025


def best_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 3, burst_seconds: float = 0.03
) -> dict[str, float]:
    """Each contender's best time for one call. They take turns, so a noisy moment hits them alike."""
    for run in contenders.values():
        run()
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            deadline = time.perf_counter() + burst_seconds
            while (start := time.perf_counter()) < deadline:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def machine(threads: int) -> str:
    features = llvm.get_host_cpu_features()
    found = [name for name in ("avx2", "avx512f", "avx512vnni", "avxvnni", "neon") if features.get(name)]
    return f"{llvm.get_host_cpu_name()} ({', '.join(found)}), {threads} threads"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, so that it can go into the docs as it is."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in row) + " |", flush=True)
