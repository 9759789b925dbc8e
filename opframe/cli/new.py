"""`opframe new`: the two files of a plugin, to start from."""

import keyword
import re
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from opframe.cli.output import say
from opframe.cli.plugins import Plugins, load_plugins
from opframe.errors import Error, SchemaError
from opframe.schema import catalog

_SCHEMA = Template("""\
$name:
  doc: The square of each element, times `scale`.
  types: {T: float}
  inputs:
    X: T[*S]
  outputs:
    Y: T[*S]
  attrs:
    scale: {type: float, default: 1.0, doc: Multiplies the result.}
  gradient:
    X: 2 * scale * X * dY
""")

_PYTHON = Template('''\
"""The $name op. Its schema is in $stem.yaml."""

from pathlib import Path

import numba

import opframe as of

of.load_ops(Path(__file__).with_name("$stem.yaml"))


@of.reference("$name")
def reference(X, *, scale):
    """Plain NumPy that is obviously right. Kernels are checked against it."""
    return scale * X * X


@numba.njit(nogil=True)
def loop(x, y, scale):
    for i in range(x.size):
        y[i] = scale * x[i] * x[i]


@of.kernel("$name", device="cpu")
def kernel(X, Y, *, scale):
    """Fills Y. The arrays are C-contiguous. Without a kernel, the op runs on its reference."""
    loop(X.reshape(-1), Y.reshape(-1), X.dtype.type(scale))
''')


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The op's name, such as TemporalShift.")],
    plugin: Plugins = None,
) -> None:
    """Write a working plugin into the current folder."""
    load_plugins(plugin)
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or keyword.iskeyword(name):
        raise typer.BadParameter(f"an op's name is letters, digits and _, as in TemporalShift, but is {name!r}")
    if schema := catalog.find_plugin(name):
        raise SchemaError(f"{name} is already declared, at {schema.source}")
    # The suffix keeps an op such as Random from hiding the module of that name.
    stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().removesuffix("_op") + "_op"
    files = {Path(f"{stem}.yaml"): _SCHEMA, Path(f"{stem}.py"): _PYTHON}
    if existing := [str(file) for file in files if file.exists() or file.is_symlink()]:
        raise Error(f"nothing was written, because this would overwrite {' and '.join(existing)}")
    for file, template in files.items():
        with file.open("x", encoding="utf-8") as opened:
            opened.write(template.substitute(name=name, stem=stem))
    if name in catalog.built_in:
        say(f"Wherever this plugin is imported, {name} means it and not the built-in op.")
    say(f"Wrote {stem}.yaml and {stem}.py. Check them with:\n  opframe check --plugin {stem}.py {name}")
