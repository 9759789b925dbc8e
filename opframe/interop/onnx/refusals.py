"""Every reason why a model cannot be read, so that it is refused once."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from opframe.errors import Error, FormatError, ShapeError
from opframe.interop import building
from opframe.interop.onnx.conversion import NeedsValues, Values
from opframe.interop.onnx.functions import all_nodes
from opframe.interop.onnx.tensors import SizeNames, dtype_of

_MOST_SHOWN = 20


class Refusals:
    """Past a node that fails, reading goes on with stand-ins for its outputs, where ONNX can infer their types."""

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
        """A stand-in lacks its value and its true sizes, so with `is_guess` an error about those does not count."""
        try:
            yield
        except (FormatError, ShapeError) as error:
            is_echo = self._missing and isinstance(error.__cause__, LookupError)  # of a missing op in a function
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
        self, reads: Sequence[str], writes: Sequence[str], blobs: MutableMapping[str, Any], values: Values
    ) -> None:
        """For whichever outputs a node has not given."""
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
        if len(self._reasons) < 2:
            if self._reasons:
                raise self._reasons[0]
            return
        alike: dict[str, list[str]] = {}  # the same trouble at several nodes is told once
        for reason in map(str, self._reasons):
            alike.setdefault(re.sub(r"'[^']*'|\"[^\"]*\"|node \d+", "", reason), []).append(reason)
        lines = [f"- {first}" + (f" (and {len(rest)} more like it)" if rest else "") for first, *rest in alike.values()]
        more = [f"- and {len(lines) - _MOST_SHOWN} other reasons"] if len(lines) > _MOST_SHOWN else []
        text = "\n".join([f"{self._source} cannot be read:", *lines[:_MOST_SHOWN], *more])
        if all(isinstance(reason, NeedsValues) for reason in self._reasons):
            raise NeedsValues(text, [name for reason in self._reasons for name in reason.inputs])  # type: ignore[attr-defined]
        raise (ShapeError if all(isinstance(reason, ShapeError) for reason in self._reasons) else FormatError)(text)
