"""A net as a picture: Graphviz DOT, and SVG where Graphviz is installed."""

import shutil
import subprocess
from collections.abc import Iterable

from opframe.errors import Error
from opframe.graph.control import bodies_of
from opframe.graph.core import NetCore
from opframe.graph.nodes import Blob, Op
from opframe.graph.printing import printable

LAYOUT_SECONDS = 60
MOST_OPS_IN_A_NOTEBOOK = 500  # a notebook draws unasked, so it must never keep the user waiting
_LONGEST_LINE = 200
_STYLES = {
    "op": 'fillcolor="#e8eef7"',
    "input": 'fillcolor="#e3f2e1", style="filled,rounded"',
    "output": 'fillcolor="#fdeeda", style="filled,rounded"',
    "held": 'fillcolor="#f2f2f2", style="filled,rounded"',
    "update": 'fillcolor="#f2f2f2", style="filled,rounded,dashed"',
}


def to_dot(net: NetCore) -> str:
    """The net as DOT. Params and constants are listed in the ops that read them, which keeps the picture narrow."""
    lines = [
        "digraph net {",
        f"  graph [label={_label([str(net.name)])}, labelloc=t, fontname=Helvetica, ranksep=0.3]",
        '  node [shape=box, style=filled, fontname=Helvetica, fontsize=10, color="#8090a0", margin="0.15,0.06"]',
        '  edge [color="#607080", arrowsize=0.7]',
    ]
    _draw(net, lines)
    return "\n".join([*lines, "}", ""])


def _draw(net: NetCore, lines: list[str]) -> list[str]:
    """Append the net's nodes and edges, and give the nodes of its outputs."""
    makers: dict[Blob, str] = {}

    def node(style: str, text: Iterable[str], sources: Iterable[Blob] = ()) -> str:
        tails = dict.fromkeys(map(maker, sources))
        name = f"n{len(lines)}"
        lines.append(f"  {name} [label={_label(text)}, {_STYLES[style]}]")
        lines.extend(f"  {tail} -> {name}" for tail in tails)
        return name

    def maker(blob: Blob) -> str:
        if blob not in makers:
            makers[blob] = node("input" if blob._held is None else "held", [blob.name, str(blob.type)])
        return makers[blob]

    for blob in net._inputs.values():
        maker(blob)
    for op in net._ops:
        flowing = [blob for blob in op.inputs if blob is not None and blob._held is None]
        makers.update(dict.fromkeys(op.outputs, node("op", _op_text(op), flowing)))
        for role, body in bodies_of(op).items():
            lines += [f"  subgraph cluster_{len(lines)} {{", f"  graph [label={_label([role])}, style=dashed]"]
            ends = _draw(body.net, lines)
            lines += ["  }", *(f"  {end} -> {makers[op.outputs[0]]} [style=dashed]" for end in ends)]
    outputs = [node("output", [name], [blob]) for name, blob in net._outputs.items()]
    for param, value in net._updates.items():
        node("update", [f"update {param.name}"], [value])
    return outputs


def _op_text(op: Op) -> list[str]:
    held = [(o, blob) for o, blob in op._schema.by_input(op.inputs) if blob is not None and blob._held is not None]
    return [
        op.type,
        *(f"{operand.name} = {blob.name}  {blob.type}" for operand, blob in held),
        *(f"→ {blob.name}  {blob.type}" for blob in op.outputs),
    ]


def _label(lines: Iterable[str]) -> str:
    shown = [printable(line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…") for line in lines]
    # Graphviz reads backslash escapes and HTML entities even in a plain label, and limits the length of one string.
    escaped = [line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown]
    return " + ".join(f'"{line}\\n"' for line in escaped)


def to_svg(net: NetCore) -> str:
    if (dot := shutil.which("dot")) is None:
        raise Error("drawing an SVG needs Graphviz, and its `dot` is not on the PATH; install it, or ask for DOT")
    try:
        done = subprocess.run(
            [dot, "-Tsvg"], input=to_dot(net), capture_output=True, encoding="utf-8", timeout=LAYOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Error(
            f"Graphviz did not lay out {len(net._ops):,} ops in {LAYOUT_SECONDS} s; draw a part, made with net.extract"
        ) from None
    if done.returncode:
        raise Error(f"Graphviz failed: {done.stderr.strip():.500}")
    return done.stdout


def notebook_svg(net: NetCore) -> str | None:
    """`None` makes a notebook show the net as text."""
    return to_svg(net) if len(net._ops) <= MOST_OPS_IN_A_NOTEBOOK and shutil.which("dot") else None
