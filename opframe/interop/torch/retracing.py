"""Making `torch.compile` trace an op or a module again after a rule is redefined.

Compiled code holds the backward pass that the old rule gave. Dynamo's guards and its caches all go by name,
so what was traced takes a new one. A new op, a kernel or a number of threads is no reason to compile again.
"""

import dataclasses
import weakref
from typing import Protocol

from opframe.schema import catalog
from opframe.schema.declaration import OpSchema, Rules


class Traceable(Protocol):
    def rename(self) -> None: ...


Definitions = dict[str, tuple[OpSchema, Rules]]  # by key

_traced: "weakref.WeakKeyDictionary[Traceable, Definitions]" = weakref.WeakKeyDictionary()


def _definitions() -> Definitions:
    schemas = (*catalog.built_in.values(), *catalog.schemas.values())
    return {schema.key: (schema, dataclasses.replace(schema.rules)) for schema in schemas}


def note_traced(owner: Traceable) -> None:
    if owner not in _traced:
        _traced[owner] = _definitions()


def _rename_outdated() -> None:
    now = _definitions() if _traced else {}
    for owner, then in list(_traced.items()):
        if any(now.get(key, definition) != definition for key, definition in then.items()):
            _traced.pop(owner, None)
            owner.rename()


catalog.change_listeners.append(_rename_outdated)
