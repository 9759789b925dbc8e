"""Machine code: optimised from LLVM IR, kept on disk, and loaded into the process.

Numba's own cache misses edits to callees, cannot key closures and needs a writable folder. This one
is keyed by whatever its caller says the code depends on, and works from memory when it cannot write.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock

from . import host

ENTRY = "opframe_entry"
_DIGEST_BYTES = 32
_TOOLCHAIN = repr(
    (numba.__version__, llvmlite.__version__, llvm.get_process_triple(), host.CPU_NAME, host.FEATURES)
).encode() + b"".join(Path(__file__).with_name(name).read_bytes() for name in ("cache.py", "frontend.py"))

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# A child that was forked while another thread compiled would wait for that lock for ever.
_compiling = global_compiler_lock._lock
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)

_addresses: dict[str, int] = {}
compile_listeners: list[Callable[[str], None]] = []


def folder() -> Path:
    if chosen := os.environ.get("OPFRAME_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opframe")


def entry_point(name: str, key: str, build: Callable[[], llvm.ModuleRef]) -> int:
    """The address of the function `ENTRY` of the module that `build` makes, which `key` must identify."""
    if (address := _addresses.get(key)) is not None:
        return address
    with global_compiler_lock:
        if key not in _addresses:
            identity = hashlib.sha256(_TOOLCHAIN + key.encode()).digest()
            path = folder() / f"{name}-{identity.hex()[:32]}.o"
            code = _read(path, identity)
            if code is None:
                for listener in compile_listeners:
                    listener(name)
                code = _machine().emit_object(optimised(build()))
                _write(path, identity, code)
            _addresses[key] = _load(code)
    return _addresses[key]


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
    # Kernels spell out their vectors; LLVM's guesses would only bloat their remainder loops.
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(module: llvm.ModuleRef) -> str:
    return str(_machine().emit_assembly(optimised(module)))


def _load(code: bytes) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = int(engine.get_function_address(ENTRY))
    engine.detach()  # never freed: a worker thread may still be inside this code when Python exits
    return address


def _digest(identity: bytes, code: bytes) -> bytes:
    """It covers the key, so a sound file that lies under another's name is not taken for that one."""
    return hashlib.sha256(identity + code).digest()


def _read(path: Path, identity: bytes) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if _digest(identity, code) == digest else None


def _write(path: Path, identity: bytes, code: bytes) -> None:
    # The rename is atomic, so processes that fill the cache at once never see half a file.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(_digest(identity, code) + code)
            draft.replace(path)
