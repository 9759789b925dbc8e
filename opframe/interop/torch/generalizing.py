"""Which axes of an op's inputs become symbolic, so that one graph serves many shapes.

As in `torch.compile`, an axis does once it has been seen to change. The others, such as channels, stay numbers, which
kernels make use of.
"""

from collections.abc import Hashable, Sequence

from opframe.runtime.caching import PlanCache
from opframe.schema.size import Dim, symbol
from opframe.schema.tensor import TensorType

Types = tuple[TensorType | None, ...]

_MOST_KINDS = 64


class ChangingAxes:
    def __init__(self) -> None:
        # By dtypes and ranks: each input's sizes so far, with `None` for one that has changed.
        self._seen: PlanCache[list[list[Dim | None]]] = PlanCache(_MOST_KINDS)

    def generalized(self, types: Sequence[TensorType | None], variant: Hashable) -> tuple[Types, dict[str, Dim]]:
        """The types with a name for each axis that changes, and the names' values.

        Equal sizes share a name, and 0 and 1 stay numbers, so the names broadcast as the numbers do.
        """
        kind = (variant, *(tensor and (tensor.dtype, tensor.ndim) for tensor in types))
        seen = self._seen.get_or_build(kind, lambda: [[*tensor.shape] if tensor else [] for tensor in types])
        names: dict[Dim, str] = {}
        general: list[TensorType | None] = []
        for tensor, sizes in zip(types, seen):
            shape = [*tensor.shape] if tensor else []
            for axis, size in enumerate(shape):
                if sizes[axis] != size:
                    sizes[axis] = None
                    shape[axis] = size if size in (0, 1) else symbol(names.setdefault(size, f"s{len(names)}"))
            general.append(tensor and TensorType(shape, tensor.dtype))
        return tuple(general), {name: size for size, name in names.items()}
