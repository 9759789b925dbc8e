"""The ops that fusion makes. Each is an op like any other, with a schema of its own that carries its work.

There are two kinds. A fused loop carries the loop IR of the ops that it replaces. The other kind has a *host*, an op
with hand-written kernels such as Conv, and carries the epilogue and the accesses that those kernels do on the way.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

from opframe.graph.nodes import Blob, Op
from opframe.loops.loop import BoundLoop, Formula, Loop, spelling
from opframe.runtime.call import Access, Epilogue
from opframe.runtime.registry import TakesAccess
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import Operand, OpSchema, Rules, derived
from opframe.schema.inference import Typed
from opframe.schema.tensor import DType, inverse_axes


@dataclasses.dataclass(eq=False, kw_only=True)
class FusedSchema(OpSchema):
    """Its name lists the ops that it replaces, as in "Conv + Relu". Its key is unique to what it computes."""

    is_fused = True
    digest: str
    host: OpSchema | None = None  # None for a fused loop
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    accesses: tuple[Access, ...] = ()
    taker: TakesAccess | None = None  # only the kernel that is marked with it has agreed to the accesses

    @property
    def key(self) -> str:
        return f"{self.name} {self.digest}"


def host_of(schema: OpSchema) -> OpSchema:
    """The op whose kernels run this one."""
    return schema.host if isinstance(schema, FusedSchema) and schema.host else schema


def epilogue_of(schema: OpSchema) -> Epilogue:
    return schema.epilogue if isinstance(schema, FusedSchema) else Epilogue()


def accesses_of(schema: OpSchema) -> tuple[Access, ...]:
    return schema.accesses if isinstance(schema, FusedSchema) else ()


def taker_of(schema: OpSchema) -> TakesAccess | None:
    return schema.taker if isinstance(schema, FusedSchema) else None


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


def _with_accesses_apart(host: OpSchema, accesses: Sequence[Access], inputs: Sequence[Blob], attrs: Attrs) -> Blob:
    """Appends the host with an ordinary op for each access."""
    net, seen = inputs[0].net, list(inputs)
    for slot, (x, access) in enumerate(zip(inputs, accesses)):
        if access.axes is not None:
            seen[slot] = net._add("Transpose", [x], axes=access.axes)
        elif access.columns is not None:
            seen[slot] = net._add("Slice", [x], starts=access.columns.start, ends=access.columns.stop, axes=-1)
        elif access.widened_to is not None:
            seen[slot] = net._add("Cast", [x], to=access.widened_to)
        elif access.shuffled > 1:
            seen[slot] = net._add("ChannelShuffle", [x], group=access.shuffled, order="NHWC")
    result: Blob = net._add(host.key, seen, **attrs)
    if accesses and accesses[-1].axes is not None:
        result = net._add("Transpose", [result], axes=inverse_axes(accesses[-1].axes))
    return result


def _op_of(access: Access) -> str:
    if access.shuffled > 1:
        return "ChannelShuffle"
    return "Transpose" if access.axes else "Slice" if access.columns else "Cast" * (access != Access())


def with_accesses(
    host: Op, taker: TakesAccess, accesses: tuple[Access, ...], inputs: Sequence[Blob | None], output: Blob
) -> Op:
    """The op that is `host`, reading `inputs` and writing `output` through the accesses."""
    types = tuple(None if blob is None else blob.type for blob in inputs)
    typed = dataclasses.replace(host._typed, inputs=types, outputs=(output.type,))
    return Op(_accessing_schema(host._schema, taker, accesses), typed, tuple(inputs), (output,), host.origin)


@functools.lru_cache(maxsize=4096)
def _accessing_schema(host: OpSchema, taker: TakesAccess, accesses: tuple[Access, ...]) -> FusedSchema:
    def apart(*inputs: Blob, **attrs: Any) -> Blob:
        return _with_accesses_apart(host, accesses, inputs, attrs)

    names = list(map(_op_of, accesses))
    return derived(
        FusedSchema,
        host,
        name=" + ".join(filter(None, [*dict.fromkeys(names[:-1]), host.name, names[-1]])),
        rules=Rules(composition=apart),
        digest=_digest(f"{host.key} {accesses}"),
        host=host,
        accesses=accesses,
        taker=taker,
    )


def with_epilogue(host: Op, follower: Op, epilogue: Epilogue, addend: Blob | None = None) -> Op:
    """The op that is `host` followed by `follower`, the one reader of its result. The addend is its last input."""
    schema = hosting_schema(host._schema, follower.type, epilogue, None if addend is None else addend.dtype)
    inputs = (*host.inputs, *([] if addend is None else [addend]))
    typed = dataclasses.replace(host._typed, inputs=tuple(None if blob is None else blob.type for blob in inputs))
    return Op(schema, typed, inputs, follower.outputs, host.origin)


@functools.lru_cache(maxsize=4096)
def hosting_schema(host: OpSchema, follower: str, epilogue: Epilogue, addend: DType | None = None) -> FusedSchema:
    def apart(*inputs: Blob, **attrs: Any) -> Blob:
        """The unfused ops, which run if every kernel declines the epilogue."""
        net, count = inputs[0].net, len(host.inputs)
        result = _with_accesses_apart(host_of(host), accesses_of(host), inputs[:count], attrs)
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
        host=host_of(host),
        accesses=accesses_of(host),
        taker=taker_of(host),
        epilogue=dataclasses.replace(epilogue, addend=None if addend is None else len(host.inputs) + len(host.outputs)),
    )
