"""Numba as a front end: Python functions become unoptimised LLVM IR, to be optimised once, together.

`njit` would optimise and generate code for every helper and again for each of its callers, which
makes a first run several times longer.
"""

import functools
import hashlib
import sys
import types as pytypes
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.base import BaseContext
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global, signature

from opframe import system
from opframe.errors import DeviceError
from opframe.schema.size import ceil_div

F = TypeVar("F", bound=Callable[..., object])
_PACKAGE = __name__.partition(".")[0]


def check_numba() -> None:
    """Refuse a Numba that lacks a private name used here, since an override of it would silently do nothing."""
    overridden = [name for name in vars(_RawLibrary) if not name.startswith("__") and name != "_abc_impl"]
    missing = [name for name in overridden if not hasattr(CPUCodeLibrary, name)]
    if not hasattr(global_compiler_lock, "_lock"):
        missing.append("_lock")
    if missing:
        raise DeviceError(
            f"opframe drives Numba's compiler through {', '.join(missing)}, which Numba {numba.__version__} does not "
            "have; install the version that opframe requires"
        )


class _RawLibrary(CPUCodeLibrary):
    """Links IR, and neither optimises it nor turns it into machine code."""

    def _optimize_functions(self, module: ir.Module) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


check_numba()

# A child that was forked while another thread compiled would wait for that lock for ever.
_compiling = global_compiler_lock._lock
system.on_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


def new_library(name: str) -> CPUCodeLibrary:
    return _RawLibrary(cpu_target.target_context.codegen(), name)


@functools.cache
def lower(
    function: Callable[..., object], argument_types: tuple[types.Type, ...], inline: bool = True
) -> compiler.CompileResult:
    """Have Numba infer the types in `function` and lower it to LLVM IR. The result holds no machine code."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model = "numpy"
    flags.nrt = False
    result = compiler.compile_extra(
        cpu_target.typing_context,
        cpu_target.target_context,
        function,
        argument_types,
        None,
        flags,
        {},
        library=new_library(function.__qualname__),
    )
    emitted = result.library.get_function(result.fndesc.mangled_name)
    emitted.add_function_attribute("alwaysinline" if inline else "noinline")
    return result


def _callable_from_kernels(function: F, inline: bool) -> F:
    class Template(AbstractTemplate):
        key = function

        def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature:
            args = tuple(types.unliteral(argument) for argument in args)
            return signature(lower(function, args, inline).signature.return_type, *args)

    infer_global(function, types.Function(Template))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: BaseContext, builder: ir.IRBuilder, called: Signature, args: Sequence[ir.Value]) -> ir.Value:
        callee = lower(function, called.args, inline)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, callee.signature, args)

    return function


def inlined(function: F) -> F:
    """Mark a helper that tasks may call, with positional arguments. It is always inlined. Python can still call it."""
    return _callable_from_kernels(function, inline=True)


inlined(ceil_div)


def outlined(function: F) -> F:
    """Like `inlined`, but the helper is never inlined, and so has the registers to itself."""
    return _callable_from_kernels(function, inline=False)


def fingerprint(value: object) -> str:
    """Text that changes whenever code compiled from `value` could: its source files and closure."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, pytypes.FunctionType):
        cells = [fingerprint(cell.cell_contents) for cell in value.__closure__ or ()]
        return f"{value.__qualname__}({', '.join(cells)})@{source_digest(value.__module__)}"
    if isinstance(value, tuple):
        return f"{type(value).__name__}({', '.join(map(fingerprint, value))})"
    return f"{type(value).__name__}:{value!r}"


@functools.cache
def source_digest(module_name: str) -> str:
    """A hash of a module, of the modules of this package that it uses, and of their constants."""
    digest = hashlib.sha256()
    reached = {module_name}
    pending = [module_name]
    while pending:
        fresh = set(_modules_used_by(pending.pop())) - reached
        reached |= fresh
        pending += fresh
    for name in sorted(reached):
        module = sys.modules[name]
        digest.update(Path(str(module.__file__)).read_bytes())
        constants = [(k, v) for k, v in vars(module).items() if k.isupper() and isinstance(v, int | float)]
        digest.update(repr(constants).encode())
    return digest.hexdigest()


def _modules_used_by(name: str) -> Iterator[str]:
    for value in vars(sys.modules[name]).values():
        owner = value.__name__ if isinstance(value, pytypes.ModuleType) else getattr(value, "__module__", "")
        if str(owner).startswith(f"{_PACKAGE}."):
            yield owner
