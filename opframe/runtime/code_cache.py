"""Compiled code on disk, for every device. The cache is only a help: nothing here fails for want of a folder."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from opframe import system

LARGEST_BYTES = 256 << 20  # a kernel takes about 10 kB
_DIGEST_BYTES = 32
_OWN_FILE = re.compile(r".*-[0-9a-f]{32}\.o")  # the user may have chosen a folder that holds other things

_unchecked_bytes = LARGEST_BYTES  # written since the folder was last measured; a process measures at its first write


def folder() -> Path:
    if chosen := os.environ.get("OPFRAME_CACHE_DIR"):
        return Path(chosen)
    return Path(system.cache_home(), "opframe")


def is_writable() -> bool:
    return folder().is_dir() and os.access(folder(), os.W_OK)


def _path(name: str, identity: bytes) -> Path:
    return folder() / f"{name}-{identity.hex()[:32]}.o"


def _digest(identity: bytes, code: bytes) -> bytes:
    """It covers the identity, so a sound file that lies under another's name is not taken for that one."""
    return hashlib.sha256(identity + code).digest()


def read(name: str, identity: bytes) -> bytes | None:
    """`identity` is a hash of all that the code depends on."""
    try:
        stored = (path := _path(name, identity)).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # what was used longest ago goes first
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if _digest(identity, code) == digest else None


def write(name: str, identity: bytes, code: bytes) -> None:
    global _unchecked_bytes
    # The rename is atomic, so processes that fill the cache at once never see half a file.
    with contextlib.suppress(OSError):
        (path := _path(name, identity)).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(_digest(identity, code) + code)
            draft.replace(path)
        _unchecked_bytes += len(code)
        if _unchecked_bytes > LARGEST_BYTES // 16:
            _unchecked_bytes = 0
            _evict()


def _evict() -> None:
    """Leaves room for what will be written before the next look."""
    with os.scandir(folder()) as entries:
        files = [(entry.stat(), entry.path) for entry in entries if _OWN_FILE.fullmatch(entry.name)]
    room = LARGEST_BYTES - LARGEST_BYTES // 8
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            Path(path).unlink(missing_ok=True)
