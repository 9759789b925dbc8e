"""The ops that fusion makes. Each is an op like any other, with a schema of its own that carries its work."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

from opframe.graph.nodes import Blob, Op
from opframe.loops.loop import BoundLoop, Formula, Loop, spelling
from opframe.runtime.call import Epilogue
from opframe.schema import catalog
from opframe.schema.declaration import Operand, OpSchema, Rules, derived
from opframe.schema.inference import Typed
from opframe.schema.tensor import DType


@dataclasses.dataclass(eq=False, kw_only=True)
class FusedSchema(OpSchema):
    """Its name lists the ops that it stands for, and its key what it computes."""

    digest: str
    # If it is an op with kernels of its own, and more work on the result: that op, and the work.
    host: OpSchema | None = None
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)

    @property
    def key(self) -> str:
        return f"{self.name} {self.digest}"


def host_of(schema: OpSchema) -> OpSchema:
    """The op whose kernels run this one."""
    return schema.host if isinstance(schema, FusedSchema) and schema.host else schema


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _operand(name: str, dtype: DType) -> Operand:
    return Operand(name, dtype.name, None, dtype.name)


@functools.lru_cache(maxsize=4096)
def _loop_schema(name: str, work: Formula | Loop) -> FusedSchema:
    if isinstance(work, Formula):
        inputs, outputs, text = work.operand_dtypes, [result.dtype for result in work.results], repr(work)
        rules = Rules(formula=lambda schema, typed: work)
    else:
        inputs, outputs = (
            tuple(array.dtype for array in work.inputs if array),
            [tensor.dtype for tensor in work.outputs],
        )
        rules, text = Rules(loop=lambda schema, typed: BoundLoop(work, typed.attrs)), spelling(work.outputs)
    return derived(
        FusedSchema,
        catalog.by_key("Identity"),
        name=name,
        inputs=tuple(_operand(f"X{k}", dtype) for k, dtype in enumerate(inputs)),
        outputs=tuple(_operand(f"Y{k}", dtype) for k, dtype in enumerate(outputs)),
        rules=rules,
        digest=_digest(text),
    )


def loop_op(
    names: Sequence[str], work: Formula | BoundLoop, inputs: Sequence[Blob], outputs: Sequence[Blob], origin: str
) -> Op:
    """An op that computes `outputs` from `inputs` in one loop. Its attributes are the loop's sizes."""
    schema = catalog.add_derived(_loop_schema(" + ".join(names), work if isinstance(work, Formula) else work.loop))
    attrs = {} if isinstance(work, Formula) else dict(work.sizes)
    typed = Typed(tuple(blob.type for blob in inputs), tuple(blob.type for blob in outputs), attrs)
    return Op(schema, typed, tuple(inputs), tuple(outputs), origin)


def with_epilogue(host: Op, follower: Op, epilogue: Epilogue, addend: Blob | None = None) -> Op:
    """The host, doing the work of the one op that reads its result. The addend becomes its last input."""
    schema = hosting_schema(host._schema, follower.type, epilogue, None if addend is None else addend.dtype)
    inputs = (*host.inputs, *([] if addend is None else [addend]))
    typed = dataclasses.replace(host._typed, inputs=tuple(None if blob is None else blob.type for blob in inputs))
    return Op(schema, typed, inputs, follower.outputs, host.origin)


@functools.lru_cache(maxsize=4096)
def hosting_schema(host: OpSchema, follower: str, epilogue: Epilogue, addend: DType | None = None) -> FusedSchema:
    def apart(*inputs: Blob, **attrs: Any) -> Blob:
        """For when every kernel turns the epilogue down."""
        net, count = inputs[0].net, len(host.inputs)
        result: Blob = net._add(host.key, inputs[:count], **attrs)
        result = result if addend is None else result + inputs[count]
        result = net._add("Max", [result, epilogue.low]) if epilogue.low > -math.inf else result
        result = net._add("Min", [result, epilogue.high]) if epilogue.high < math.inf else result
        if epilogue.rule is None:
            return result
        return net._add(catalog.add_derived(_loop_schema(follower, epilogue.rule)).key, [result])  # type: ignore[no-any-return]

    return derived(
        FusedSchema,
        host,
        name=f"{host.name} + {follower}",
        inputs=(*host.inputs, *([] if addend is None else [_operand("addend", addend)])),
        rules=Rules(composition=apart),
        digest=_digest(f"{host.key} {epilogue} {addend}"),
        host=host,
        epilogue=dataclasses.replace(epilogue, addend=None if addend is None else len(host.inputs) + len(host.outputs)),
    )
