"""`ctx.parallel`: a user's Numba function, run in chunks on the pool that the built-in kernels use.

A *launcher* is compiled for each list of argument types, and serves every task that takes them. It leaves the
arguments on its stack, where the threads find them, and calls the task by its address, so no thread needs the GIL.
"""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import callconv, cgutils
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

from opframe.errors import SchemaError
from opframe.runtime.threads import get_num_threads

from .native import threads
from .native.simd import I64

_CHUNKS_PER_THREAD = 8  # enough to even out items of unequal cost
_MOST_ITEMS = 2**63 // 512  # the pool multiplies the count by a thread's number
# The pool calls `void entry(words, arrays, begin, end, thread)`, and is itself entered through such a function.
_ENTRY = ir.FunctionType(ir.VoidType(), [I64] * 5)
# The threads of one call share a *frame*, a struct with these fields.
_TASK, _FAILED, _EXCEPTION, _ARGUMENTS = range(4)


def _chunk_function(
    context: BaseContext, module: ir.Module, frame_type: ir.Type, given: types.BaseTuple, task: Signature
) -> ir.Function:
    """The entry that runs the task on one chunk. Once a chunk has raised, the others do nothing."""
    function = ir.Function(module, _ENTRY, module.get_unique_name("chunk"))
    function.linkage = "internal"
    builder, (address, _, begin, end, _) = ir.IRBuilder(function.append_basic_block()), function.args
    frame = builder.inttoptr(address, frame_type.as_pointer())
    fields = (_TASK, _FAILED, _EXCEPTION, _ARGUMENTS)
    callee, failed, exception, arguments = (cgutils.gep_inbounds(builder, frame, 0, field) for field in fields)
    with builder.if_then(builder.icmp_signed("==", builder.load_atomic(failed, "monotonic", 8), I64(0))):
        values = [begin, end, *cgutils.unpack_tuple(builder, builder.load(arguments), len(given))]
        values = [context.cast(builder, *each) for each in zip(values, (types.int64, types.int64, *given), task.args)]
        kind = context.call_conv.get_function_type(task.return_type, task.args).as_pointer()
        status, result = context.call_conv.call_function(
            builder, builder.inttoptr(builder.load(callee), kind), task.return_type, task.args, values
        )
        with builder.if_else(status.is_error, likely=False) as (raised, returned):
            with raised:
                is_first = builder.icmp_signed("==", builder.atomic_rmw("xchg", failed, I64(1), "seq_cst"), I64(0))
                with builder.if_then(builder.and_(is_first, status.is_user_exc)):
                    builder.store(builder.ptrtoint(status.excinfoptr, I64), exception)
            with returned:
                context.nrt.decref(builder, task.return_type, result)
    builder.ret_void()
    return function


@functools.cache
def _launcher(given: types.BaseTuple, task: Signature) -> CPUDispatcher:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> ir.Value:
        numbers, arguments = values
        pool_entry, pool_words, address, count, chunk, thread_count = cgutils.unpack_tuple(builder, numbers)
        contents = cgutils.pack_struct(builder, [address, I64(0), I64(0), arguments])
        frame = cgutils.alloca_once_value(builder, contents)
        entry = _chunk_function(context, builder.module, contents.type, given, task)
        # The table of a program with one step, whose words are the frame.
        table = cgutils.alloca_once(builder, ir.ArrayType(I64, threads.HEADER_WORDS + threads.ROW_WORDS))
        row = builder.ptrtoint(cgutils.gep_inbounds(builder, table, 0, threads.HEADER_WORDS), I64)
        step = [builder.ptrtoint(entry, I64), builder.sub(builder.ptrtoint(frame, I64), row), count, chunk]
        builder.store(cgutils.pack_array(builder, [I64(1), thread_count, *step]), table)
        enter = builder.inttoptr(pool_entry, _ENTRY.as_pointer())
        builder.call(enter, [pool_words, I64(0), builder.ptrtoint(table, I64), I64(0), I64(0)])
        failed, exception = (builder.load(cgutils.gep_inbounds(builder, frame, 0, k)) for k in (_FAILED, _EXCEPTION))
        with builder.if_then(builder.icmp_signed("!=", exception, I64(0)), likely=False):
            # The launcher returns as if it had raised the task's exception itself.
            slot = context.call_conv._get_excinfo_argument(builder.function)
            builder.store(builder.inttoptr(exception, slot.type.pointee), slot)
            context.call_conv._return_errcode_raw(builder, callconv.RETCODE_USEREXC)
        return failed

    run = intrinsic(lambda _, numbers, arguments: (types.int64(numbers, arguments), emit))
    signature = (types.UniTuple(types.int64, 6), given)
    return numba.njit(signature, nogil=True)(lambda numbers, arguments: run(numbers, arguments))


class _CompiledTask(NamedTuple):
    launcher: CPUDispatcher
    address: int  # of the task's machine code
    binding: inspect.Signature | None  # the task's signature, if a call must fill in defaults or pack *arguments


_compiled: "weakref.WeakKeyDictionary[object, dict[bytes, _CompiledTask]]" = weakref.WeakKeyDictionary()


def _bound(binding: inspect.Signature, arguments: tuple[object, ...]) -> tuple[object, ...]:
    """One value for each parameter after `begin` and `end`, which is how Numba's functions take them."""
    bound = binding.bind(0, 0, *arguments)
    bound.apply_defaults()
    return tuple(bound.arguments.values())[2:]


def _check_argument(name: str, argument: object) -> None:
    if isinstance(argument, tuple):
        for item in argument:
            _check_argument(name, item)
    elif argument is not None and not isinstance(argument, np.ndarray | np.generic | int | float | complex):
        raise SchemaError(
            f"ctx.parallel passes arrays, numbers, None and tuples of them, but {name} is given {argument!r:.80}"
        )


def _check_task(task: object) -> str:
    """Check that the pool can run this function, and return its name."""
    name = getattr(task, "__name__", f"{task!r:.80}")
    if not isinstance(task, CPUDispatcher):
        raise SchemaError(
            f"ctx.parallel needs a task compiled with @numba.njit(nogil=True), but {name} is not compiled"
        )
    if not task.targetoptions.get("nogil") or task.targetoptions.get("forceobj"):
        raise SchemaError(f"ctx.parallel runs {name} without the GIL; compile it with @numba.njit(nogil=True)")
    if task.targetoptions.get("parallel"):
        raise SchemaError(
            f"ctx.parallel gives {name} its threads; compile it without parallel=True, and loop with range"
        )
    return name


@global_compiler_lock
def _compile(task: CPUDispatcher, arguments: tuple[object, ...]) -> _CompiledTask:
    name, binding = _check_task(task), inspect.signature(task.py_func)
    _check_argument(name, arguments)
    try:
        values = _bound(binding, arguments)
    except TypeError as error:
        raise SchemaError(
            f"ctx.parallel calls {name}{binding} with begin, end and {len(arguments)} more arguments: {error}"
        ) from None
    try:
        given = types.Tuple([numba.typeof(value) for value in values])
        wanted = (types.int64, types.int64, *given)
        if task._can_compile:
            task.compile(wanted)
    except (NumbaError, ValueError) as error:
        raise SchemaError(f"ctx.parallel cannot compile {name}: {error}") from error
    found = cpu_target.typing_context.resolve_overload(task, task.nopython_signatures, wanted, {})
    if found is None:
        raise SchemaError(f"ctx.parallel calls {name} with the types {wanted}, which fit none of its signatures")
    result = task.overloads[found.args]
    is_plain = len(values) == len(arguments) and all(map(operator.is_, values, arguments))
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    return _CompiledTask(_launcher(given, result.signature), address, None if is_plain else binding)


def _find(task: CPUDispatcher, arguments: tuple[object, ...]) -> _CompiledTask:
    """Look a task up by Numba's fingerprint of the arguments, which is ten times faster than finding their types."""
    try:
        return _compiled[task][compute_fingerprint(arguments)]
    except (KeyError, TypeError, ValueError, NotImplementedError):
        compiled = _compile(task, arguments)
    with contextlib.suppress(ValueError, NotImplementedError):  # some subclasses have no fingerprint
        _compiled.setdefault(task, {})[compute_fingerprint(arguments)] = compiled
    return compiled


def run_in_chunks(task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
    if not isinstance(count, int | np.integer) or not 0 <= count < _MOST_ITEMS:
        raise SchemaError(f"ctx.parallel needs a count of items, an integer of 0 or more, but is given {count!r:.80}")
    launcher, address, binding = _find(task, arguments)
    if count == 0:
        return
    count = int(count)
    thread_count = min(get_num_threads(), threads.borrowed.team or count, count)
    chunk = max(count // (thread_count * _CHUNKS_PER_THREAD), 1)
    numbers = (*threads.native_entry(thread_count), address, count, chunk, thread_count)
    if launcher(numbers, arguments if binding is None else _bound(binding, arguments)):
        raise SchemaError(
            f"ctx.parallel: {task.__name__} raised an exception in object mode, which cannot be passed on"
        )
