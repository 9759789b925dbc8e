"""Making nodes from others: replacing some of them, or putting values in the place of indices."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from opframe.loops import nodes, places
from opframe.loops.nodes import Node
from opframe.loops.primitives import PRIMITIVES
from opframe.schema.size import Dim, Size
from opframe.schema.tensor import Shape


def rebuilt(old: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if tuple(args) == old.args:
        return old
    if old.op == "Cast":
        return nodes.cast(args[0], old.dtype)
    return nodes.apply(old.op, *args) if old.op in PRIMITIVES else nodes.node(old.op, args, old.dtype, old.attr)


def rewrite(
    roots: Iterable[Node], visit: Callable[[Node, Node], Node | None], stop: Callable[[Node], object] | None = None
) -> list[Node]:
    """Rebuild a graph from the leaves up. `visit(old, new)` gives each node's replacement, or `None` to keep `new`.

    `new` is `old` on its rewritten arguments. Nothing is rewritten below a node for which `stop` holds.
    """
    roots = list(roots)
    done: dict[Node, Node] = {}
    for old in nodes.walk(roots, stop):
        new = old if stop and stop(old) else rebuilt(old, [done[arg] for arg in old.args])
        done[old] = visit(old, new) or new
    return [done[root] for root in roots]


def replace(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return rewrite(roots, lambda old, _: replacements.get(old), replacements.__contains__)


def with_sizes(roots: Iterable[Node], sizes: Mapping[Size, Dim]) -> list[Node]:
    """A copy with each symbolic size replaced. It has new indices, so that two copies of one loop share none."""

    def changed(shape: Shape) -> Shape:
        return tuple(sizes[dim] if isinstance(dim, Size) else dim for dim in shape)

    def visit(old: Node, new: Node) -> Node | None:
        if old.op == "Index":
            return indices[old]
        if old.op == "Size":
            return nodes.size(sizes[old.attr])
        if old.op == "Array":
            return nodes.array(old.attr[0], changed(old.shape), old.dtype)
        return nodes.scatter(new.args, changed(old.shape), old.dtype, old.combine) if old.op == "Scatter" else None

    roots = list(roots)
    old = nodes.in_order(found for found in nodes.walk(roots) if found.op == "Index")
    indices = {index: nodes.index(*changed((index.extent,))) for index in old}
    return rewrite(roots, visit)


def stored(value: Node, indices: Sequence[Node]) -> Node:
    """The same value, read from a tensor over its indices: `v.tensor(i, j)[i, j]`. That keeps it in memory."""
    return nodes.read(nodes.build(value, [(index,) for index in indices]), indices)


def moves_a_scan(value: Node, indices: Collection[Node]) -> bool:
    """Whether `substitute` would have to keep the whole state of a scan in memory to replace these indices."""
    return any(
        found.op == "Scan" and nodes.depends_on(found, indices) for found in nodes.walk([value], nodes.is_tensor)
    )


def substitute(value: Node, mapping: Mapping[Node, Node], unsure: Collection[Node] = ()) -> Node:
    """`value` with other values in the place of some of its indices, all at once.

        substitute(X[i] + i, {i: p - 1})              gives X[p - 1] + (p - 1)
        substitute(X[i] + i, {i: p - 1}, unsure=[i])  gives X.padded()[p - 1] + (p - 1)

    What replaces an `unsure` index may lie outside that index's extent, so the reads that depend on it get guards.
    """
    changes = {index: new for index, new in mapping.items() if new is not index and index in value.free}
    if not changes:
        return value
    incoming = frozenset[Node]().union(*(new.free for new in changes.values()))
    renamed: dict[Node, Node] = {}

    def visit(old: Node, new: Node) -> Node | None:
        if not nodes.depends_on(old, changes):
            return None
        if old.op == "Index":
            return changes[old]
        if old.op == "Scan":
            return substitute(stored(old, nodes.in_order(old.free)), changes, unsure)
        if old.op == "Reduce":  # its bound indices stay, and are renamed if the new values use the same ones
            bound = {i: renamed.setdefault(i, nodes.index(i.extent)) if i in incoming else i for i in old.bound}
            body = substitute(old.args[0], {**changes, **bound}, set(unsure) - set(bound))
            return nodes.node("Reduce", [body, *bound.values()], old.dtype, old.attr)
        if old.op == "Read":
            axes = zip(old.guards, old.places, new.places, old.args[0].shape)
            guards = [(g or nodes.depends_on(p, unsure)) and not places.is_surely_inside(q, n) for g, p, q, n in axes]
            return nodes.read(new.args[0], new.places, guards)
        return None

    return rewrite([value], visit, lambda old: old.op in ("Reduce", "Scan") or not nodes.depends_on(old, changes))[0]


def element(built: Node, at: Sequence[Node], guards: Sequence[bool]) -> Node:
    """Inline a read of a Build: `(2 * X[i]).tensor(i)[k + 1]` becomes `2 * X[k + 1]`.

    A place on a flattened axis is split with `//` and `%`, unless it is plainly made of indices of the same extents.
    """
    mapping: dict[Node, Node] = {}
    for axis, place in zip(built.axes, at):
        digits = places.mixed_radix(places.linear(place), nodes.count_of(axis)) if len(axis) > 1 else None
        if digits and [digit.extent for digit in digits] == [index.extent for index in axis]:
            mapping.update(zip(axis, digits))
            continue
        for index in axis[:0:-1]:
            mapping[index] = nodes.apply("Mod", place, nodes.size(index.extent))
            place = nodes.apply("FloorDiv", place, nodes.size(index.extent))
        mapping.update(zip(axis, [place]))
    unsure = [index for axis, guard in zip(built.axes, guards) if guard for index in axis]
    return nodes.where_or_zero(nodes.inside(at, built.shape, guards), substitute(built.args[0], mapping, unsure))


def transposed(tensor: Node, axes: Sequence[int]) -> Node:
    """The tensor with its axes permuted, as by `np.transpose`."""
    if list(axes) == sorted(axes):
        return tensor
    if tensor.op != "Scatter":
        built = nodes.whole(tensor)
        return nodes.build(built.args[0], [built.axes[axis] for axis in axes])
    terms = [
        nodes.term(t.args[0], [t.places[a] for a in axes], [t.guards[a] for a in axes], t.bound) for t in tensor.args
    ]
    return nodes.scatter(terms, tuple(tensor.shape[axis] for axis in axes), tensor.dtype, tensor.combine)


def rearranged(roots: Iterable[Node], moves: Mapping[Node, tuple[Node, Sequence[int]]]) -> list[Node]:
    """Redirect reads to transposed copies. With `moves = {X: (T, [1, 0])}`, each `X[i, j]` becomes `T[j, i]`."""

    def visit(old: Node, new: Node) -> Node | None:
        if old.op != "Read" or old.args[0] not in moves:
            return None
        tensor, axes = moves[old.args[0]]
        return nodes.read(tensor, [new.places[axis] for axis in axes], [new.guards[axis] for axis in axes])

    return rewrite(roots, visit)
