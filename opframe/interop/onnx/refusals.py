"""Collects every reason why a model cannot be read, so that one error lists them all."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

import onnx
from google.protobuf.message import EncodeError

from opframe.errors import Error, FormatError, ShapeError
from opframe.interop import building
from opframe.interop.onnx.conversion import KnownValues, NeedsValues, Operand
from opframe.interop.onnx.functions import all_nodes
from opframe.interop.onnx.limits import PastLimit
from opframe.interop.onnx.tensors import SizeNames, dtype_of

_MOST_SHOWN = 20


class Refusals:
    """The reasons so far. After a node fails, reading goes on with stand-ins for its outputs, typed by ONNX."""

    def __init__(self, model: onnx.ModelProto, source: str, missing: Mapping[tuple[str, str], str]) -> None:
        self._model, self._source, self._missing = model, source, missing
        self._reasons: list[Error] = [building.unsupported(source, missing.values())] if missing else []
        self._sizes = SizeNames()
        self.guessed: set[str] = set()  # the names of the stand-ins, and of all that is made from them

    def add(self, reason: Error) -> None:
        self._reasons.append(reason)

    def would_fail(self, node: onnx.NodeProto) -> bool:
        return bool(self._missing) and any((x.domain, x.op_type) in self._missing for x in all_nodes([node]))

    @contextlib.contextmanager
    def noting(self, is_guess: bool = False) -> Iterator[None]:
        """Records an error from the block, and goes on.

        `is_guess` says that the block reads stand-ins. They lack values and true sizes, so errors about those are
        ignored.
        """
        try:
            yield
        except PastLimit:
            raise
        except (FormatError, ShapeError) as error:
            # A missing op inside a function fails as a KeyError, and is among the reasons already.
            is_echo = self._missing and isinstance(error.__cause__, LookupError)
            if not (is_echo or (is_guess and isinstance(error, NeedsValues | ShapeError))):
                self.add(error)

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        graph = self._model.graph
        with contextlib.suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, EncodeError, ValueError
        ):
            graph = onnx.shape_inference.infer_shapes(self._model).graph
        return {value.name: value for value in (*graph.output, *graph.value_info)}

    def stand_in(
        self,
        reads: Sequence[str],
        writes: Sequence[str],
        blobs: MutableMapping[str, Operand | None],
        values: KnownValues,
    ) -> None:
        """Adds a stand-in to `blobs` for each output that a node has not given."""
        if not self._reasons:
            return
        if not self.guessed.isdisjoint(reads):
            self.guessed.update(writes)
        for name in writes:
            if name not in blobs and name in self._inferred:
                value = self._inferred[name]
                with contextlib.suppress(Error):
                    if (shape := self._sizes.shape_of(value)) is not None:
                        dtype, own = dtype_of(value.type.tensor_type.elem_type), values.net._fresh_name("unread")
                        blobs[name] = values.source(values.net.input(own, shape, dtype))
                        self.guessed.add(name)

    def raise_any(self) -> None:
        if not self._reasons:
            return
        if len(self._reasons) == 1:
            raise self._reasons[0]
        alike: dict[str, list[str]] = {}  # the same trouble at several nodes is told once
        for reason in map(str, self._reasons):
            alike.setdefault(re.sub(r"'[^']*'|\"[^\"]*\"|node \d+", "", reason), []).append(reason)
        lines = [f"- {first}" + (f" (and {len(rest)} more like it)" if rest else "") for first, *rest in alike.values()]
        more = [f"- and {len(lines) - _MOST_SHOWN} other reasons"] if len(lines) > _MOST_SHOWN else []
        text = "\n".join([f"{self._source} cannot be read:", *lines[:_MOST_SHOWN], *more])
        if len(needs := [reason for reason in self._reasons if isinstance(reason, NeedsValues)]) == len(self._reasons):
            raise NeedsValues(text, [name for reason in needs for name in reason.inputs])
        raise (ShapeError if all(isinstance(reason, ShapeError) for reason in self._reasons) else FormatError)(text)
