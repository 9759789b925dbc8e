"""Layout propagation: runs a channels-first net channels-last wherever its kernels prefer that.

An op whose kernels want NHWC is put between two transposes. The ops after it follow if they can work in either order,
by reading the tensor from before the second transpose. Nearly all the transposes then cancel or go unused.
"""

import itertools

from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.queries import constant_blobs, typical_elements
from opframe.graph.rewriting import Copier, rewrite
from opframe.passes.decomposition import orders_on_offer
from opframe.passes.editing import transposed, view_as
from opframe.passes.queries import runs_as_loop
from opframe.schema.declaration import as_tuple
from opframe.schema.keywords import rule_keywords
from opframe.schema.tensor import channels_first_axes, channels_last_axes


def _orders(op: Op, device: str) -> list[str]:
    """The orders in which an op that is now channels-first can run without transposes of its own."""
    schema = op._schema
    if schema.ordered:
        if op.attrs["order"] != "NCHW" or schema.order_changes_meaning:
            return []
        takes_order = schema.rules.composition and "order" in rule_keywords(schema.rules.composition, schema)
        return orders_on_offer(op, device) or ["NCHW", "NHWC"][: 2 if takes_order else 1]
    if schema.any_axis_order:
        labelled = all(op.attrs[name] is not None for name, a in schema.attrs.items() if a.kind in ("axis", "axes"))
        return ["NCHW", "NHWC"] if labelled and len({blob.ndim for blob in op.inputs if blob is not None}) == 1 else []
    return ["NCHW", "NHWC"] if schema.is_pointwise and runs_as_loop(op, device) else []


def _is_last_underneath(blob: Blob) -> bool:
    """Whether the blob is a channels-last tensor that was transposed back to channels-first."""
    maker = blob._op
    return bool(maker and maker._key == "Transpose" and maker.attrs["axes"] == channels_first_axes(blob.ndim))


def _to_last(blob: Blob, rank: int) -> Blob:
    if blob.ndim == rank:
        return transposed(blob, channels_last_axes(rank))
    moved = transposed(view_as(blob, (1,) * (rank - blob.ndim) + blob.shape), channels_last_axes(rank))
    # Without leading ones, a per-channel operand is the vector itself, and equal ops are seen to be equal.
    return view_as(moved, tuple(itertools.dropwhile(lambda size: size == 1, moved.shape)))


def _to_first(blob: Blob) -> Blob:
    # This is a Transpose even where a view would do, since `_is_last_underneath` looks for one.
    first: Blob = blob.net._add("Transpose", [blob], axes=channels_first_axes(blob.ndim)) if blob.ndim > 2 else blob
    return first


def _ordered_last(net: Net, op: Op, inputs: list[Blob | None]) -> list[Blob]:
    """Appends an op that has an `order` attribute in NHWC, between transposes."""
    schema = op._schema
    moved = [
        _to_last(x, x.ndim) if x is not None and o.name in schema.ordered else x for o, x in schema.by_input(inputs)
    ]
    result = net._add(op._key, moved, **{**op.attrs, "order": "NHWC"})
    outputs = schema.by_output(as_tuple(result))
    return [_to_first(blob) if operand.name in schema.ordered else blob for operand, blob in outputs]


def _relabelled_last(net: Net, op: Op, inputs: list[Blob | None]) -> list[Blob]:
    """Appends a pointwise op, or one with `any_axis_order`, between transposes, with its axes renumbered."""
    rank = max(blob.ndim for blob in inputs if blob is not None)
    axes, attrs, named = channels_last_axes(rank), dict(op.attrs), set()
    for name, attribute in op._schema.attrs.items():
        value = attrs[name]
        if attribute.kind in ("axis", "axes"):
            named |= set(value) if attribute.kind == "axes" else {value}
            attrs[name] = tuple(map(axes.index, value)) if attribute.kind == "axes" else axes.index(value)
        elif attribute.of and value is not None:
            attrs[name] = tuple(value[start + axis] for start in range(0, len(value), rank) for axis in axes)
    result = net._add(op._key, [x if x is None or x.ndim == 0 else _to_last(x, rank) for x in inputs], **attrs)

    def restored(blob: Blob) -> Blob:
        if blob.ndim == rank:
            return _to_first(blob)
        left = [axis for axis in axes if axis not in named]  # a reduction has dropped the axes that it names
        return transposed(blob, tuple(map(left.index, sorted(left))))

    return [restored(blob) for blob in as_tuple(result)]


def _inputs_are_last(op: Op, copier: Copier, constant: set[Blob]) -> bool:
    """Whether channels-last leaves no more elements to transpose than channels-first."""
    rank, ordered = max((blob.ndim for blob in op.inputs if blob is not None), default=0), op._schema.ordered
    moving = set(data_inputs(op)) - constant
    elements: dict[bool, int] = {True: 0, False: 0}
    for operand, blob in op._schema.by_input(op.inputs):
        if blob in moving and (operand.name in ordered or not ordered):
            elements[blob.ndim == rank and _is_last_underneath(copier[blob])] += typical_elements(blob)
    return rank > 2 and bool(elements[True] >= max(elements[False], 1))


def choose_order(net: Net, device: str) -> Net:
    orders = {op: _orders(op, device) for op in net._ops}
    if ["NHWC"] not in orders.values() and not any(map(_is_last_underneath, net._blobs.values())):
        return net
    constant = constant_blobs(net)

    def visit(copier: Copier[Net], op: Op) -> bool:
        if "NHWC" not in orders[op] or ("NCHW" in orders[op] and not _inputs_are_last(op, copier, constant)):
            return False
        build = _ordered_last if op._schema.ordered else _relabelled_last
        copier.replace(op, lambda *inputs: build(copier.target, op, list(inputs)))
        return True

    return rewrite(net, visit)
