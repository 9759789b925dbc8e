"""LLVM as a back end: IR is optimised, turned into machine code, and loaded into the process."""

from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numba

from . import host

ENTRY = "opframe_entry"  # the one function that a compiled module exports
# Machine code depends on all of this, besides its own source, so it is part of every key of the cache.
TOOLCHAIN = repr(
    (numba.__version__, llvmlite.__version__, llvm.get_process_triple(), host.CPU_NAME, host.FEATURES)
).encode() + b"".join(Path(__file__).with_name(name).read_bytes() for name in ("backend.py", "frontend.py"))

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def _machine() -> llvm.TargetMachine:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=host.CPU_NAME, features=host.FEATURES, opt=3, codemodel="jitdefault", jit=True
    )


def optimised(module: llvm.ModuleRef) -> llvm.ModuleRef:
    machine = _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # Kernels are vectorised by hand, so LLVM's vectorisers would only bloat their remainder loops.
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(module: llvm.ModuleRef) -> str:
    return str(_machine().emit_assembly(optimised(module)))


def machine_code(module: llvm.ModuleRef) -> bytes:
    return bytes(_machine().emit_object(optimised(module)))


def load(code: bytes) -> int:
    """Load an object file into the process, and return the address of its function `ENTRY`."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = int(engine.get_function_address(ENTRY))
    engine.detach()  # never freed: a worker thread may still be inside this code when Python exits
    return address


def stubs(count: int) -> llvm.ModuleRef:
    """A module of `count` stubs. A stub, also known as a trampoline, jumps to an address that is filled in later.

    The module's entry returns a table with two words for each stub: its own address, and the address that it jumps to.
    """
    arguments = ", ".join(f"i64 %a{k}" for k in range(6))
    functions = [
        f"""define void @stub{k}({arguments}) {{
            %target = load atomic ptr, ptr getelementptr (ptr, ptr @table, i64 {2 * k + 1}) acquire, align 8
            musttail call void %target({arguments})
            ret void
        }}"""
        for k in range(count)
    ]
    pairs = ", ".join(f"ptr @stub{k}, ptr null" for k in range(count))
    table = f"@table = global [{2 * count} x ptr] [{pairs}]"
    return llvm.parse_assembly("\n".join([table, f"define ptr @{ENTRY}() {{ ret ptr @table }}", *functions]))
