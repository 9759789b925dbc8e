"""The instruction set and caches of the CPU that kernels are compiled for."""

import llvmlite.binding as llvm
import numpy as np
import numpy.typing as npt
from numba import config

from opframe import system


def _features() -> str:
    """The CPU's features, as LLVM writes them: "+avx2,-avx512f" and so on."""
    found = llvm.get_host_cpu_features().flatten()
    # LLVM does not report Arm's dot product, and on macOS reports nothing. NumPy finds it by asking the system.
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    has_dot = "ASIMDDP" in (*extensions.get("baseline", ()), *extensions.get("found", ()))
    return f"{found},+dotprod".lstrip(",") if has_dot else found


# Numba's own overrides apply, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow every kernel.
CPU_NAME: str = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = _features() if config.CPU_FEATURES is None else config.CPU_FEATURES
IS_X86: bool = llvm.get_process_triple().startswith("x86")


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


VECTOR_BYTES = 64 if has("avx512f") else 32 if has("avx2") else 16
VECTOR_REGISTERS = 16 if IS_X86 and not has("avx512f") else 32
CACHE_LINE = 64


def lanes(dtype: npt.DTypeLike) -> int:
    """How many elements fill one vector register."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


L1_BYTES = system.cache_bytes(1) or 32 << 10
L2_BYTES = system.cache_bytes(2) or 1 << 20
L3_BYTES = system.cache_bytes(3) or 8 << 20
