"""Plugins that installed packages advertise through the entry point `opframe.plugins`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "opframe.plugins"

failures: list[str] = []  # a sentence for each plugin that could not be imported
_tried: set[str] = set()


def load(thorough: bool) -> bool:
    """Import the plugins, and say whether all of them have now been tried.

    A thorough search asks `importlib.metadata`, which is slow but also sees into zip files. A quick search asks it
    only if a folder on the path mentions the group. This takes no lock, because one could deadlock with Python's
    import locks. A second thread imports the same modules, and so waits for the first anyway.
    """
    waiting = [entry for entry in _advertised() if entry.value not in _tried] if thorough or _is_mentioned() else []
    if not waiting:
        return True
    importing = _being_imported()
    # The other plugins may build on one that is half imported, so they wait for it unless they are needed now.
    if not thorough and any(f"{entry.module}.".startswith(f"{name}.") for entry in waiting for name in importing):
        return False
    problems = []
    for entry in waiting:
        if entry.module not in importing and entry.value not in _tried:
            try:
                entry.load()
            except (Exception, SystemExit) as error:
                problems.append(f"the installed plugin {entry.name} ({entry.value}) failed to load: {error!r}")
            _tried.add(entry.value)
    failures.extend(problems)
    for problem in problems:  # last, because a warning may be set to raise
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
    return all(entry.value in _tried for entry in waiting)


@functools.cache
def _advertised() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    try:
        return list(entry_points(group=GROUP))
    except (TypeError, ValueError, OSError) as error:  # some package's entry_points.txt is damaged
        failures.append(f"the installed plugins could not be listed: {error!r}")
        warnings.warn(failures[-1], RuntimeWarning, stacklevel=1)
        return []


@functools.cache
def _is_mentioned() -> bool:
    for folder in filter(lambda entry: isinstance(entry, str), sys.path):
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info", "EGG-INFO")):
                with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    if GROUP.encode() in file.read():
                        return True
    return False


def _being_imported() -> set[str]:
    """Give the modules whose top-level code this thread is running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name == "<module>"}
