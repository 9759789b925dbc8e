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
  doc: The mean of the `width` elements of each row that end at each place. Those before the row's start count as 0.
  types: {T: float}
  inputs:
    X: T[N, L]
  outputs:
    Y: T[N, L]
  attrs:
    width: {type: int, default: 3, min: 1, doc: How many elements are averaged.}
""")

_PYTHON = Template('''\
"""The $name op. Its schema is in $stem.yaml."""

from pathlib import Path

import numpy as np

import opframe as of

of.load_ops(Path(__file__).with_name("$stem.yaml"))


@of.indexed("$name")
def rule(X, *, width):
    """What each element of Y is. The kernels for the CPU and CUDA, and the gradients, all come from this."""
    n, i, k = of.indices(*X.shape, width)
    return X.padded()[n, i - k].mean(k).tensor(n, i)


@of.reference("$name")
def reference(X, *, width):
    """Plain NumPy, against which `opframe check` tests the rule. Change it with the rule, or delete it."""
    padded = np.pad(X, [(0, 0), (width - 1, 0)])
    return sum(padded[:, k : k + X.shape[1]] for k in range(width)) / width
''')


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The op's name, such as TemporalShift.")],
    plugin: Plugins = None,
) -> None:
    """Write a working plugin, with an indexed rule, into the current folder."""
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
