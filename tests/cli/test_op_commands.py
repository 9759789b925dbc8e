import os
import re
import sys
from pathlib import Path

import pytest

from opframe.cli.plugins import load_plugins
from opframe.schema import catalog


def rows(text):
    return {cells[0]: cells[1:] for line in text.splitlines() if (cells := re.split(r"\s{2,}", line.strip()))}


def test_a_new_plugin_passes_the_battery(opframe, fresh_python):
    advice = opframe("new", "MyShift").splitlines()[-1].split()
    assert advice == ["opframe", "check", "--plugin", "my_shift_op.py", "MyShift"]
    done = fresh_python("-m", *advice, "--cases", "15")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not checked" not in done.stdout


@pytest.mark.parametrize("name", ["On", "Null", "Random", "lower_case"])
def test_new_takes_names_that_yaml_or_python_also_use(opframe, name):
    opframe("new", name)
    (plugin,) = Path().glob("*.py")
    assert plugin.stem not in sys.stdlib_module_names
    assert name in rows(opframe("list", "--plugin", plugin))


@pytest.mark.parametrize("existing", ["twice_op.py", "twice_op.yaml"])
def test_new_never_overwrites(opframe, existing):
    Path(existing).write_text("mine")
    assert existing in opframe("new", "Twice", status=1)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {existing: "mine"}


@pytest.mark.parametrize(("name", "status"), [("../Up", 2), ("my op", 2), ("class", 2), ("_Own", 2)])
def test_new_refuses_a_name_that_cannot_be_an_op(opframe, name, status):
    assert name in opframe("new", name, status=status)
    assert not list(Path().iterdir())


def test_a_new_plugin_may_take_a_built_in_name(opframe):
    assert "not the built-in op" in opframe("new", "Identity")
    plugin = ("--plugin", "identity_op.py")
    assert "identity_op.yaml" in opframe("show", "Identity", *plugin)
    assert rows(opframe("list", *plugin))["Identity"] == ["rule", "rule", "derived"]
    assert {"rule", "reference"} <= set(rows(opframe("bench", "Identity", "--input=X=2x9", *plugin)))
    assert "already declared" in opframe("new", "Identity", status=1)


def test_list_says_what_serves_each_op(opframe, write_plugin):
    table = rows(opframe("list", "--plugin", write_plugin("Twice", gradient=None)))
    assert set(table) >= set(catalog.built_in)
    assert table["op"] == ["cpu", "cuda", "orders", "gradient"]
    assert table["Twice"] == ["reference", "missing", "not written"]
    assert table["Im2Col"] == ["kernel", "kernel", "NCHW, NHWC", "written"]
    assert table["Less"][-1] == "none"
    assert table["Reshape"][0] == "view"


def test_show_prints_the_schema(opframe):
    text = opframe("show", "ChannelShuffle")
    for part in ("(X, *, group=1, order='NCHW')", "T[N, C, *S]", "C % group == 0", "ChannelShuffleGradient(dY)"):
        assert part in text
    assert "did you mean 'ChannelShuffle'" in opframe("show", "ChanelShuffle", status=1)


def test_users_text_is_never_markup_or_an_escape(opframe, write_plugin):
    plugin = write_plugin("Twice", doc=r"[bold]a[/red] \e[31m :smile:")
    assert r"[bold]a[/red] \x1b[31m :smile:" in opframe("show", "Twice", "--plugin", plugin)
    for arguments, status in [
        (["show", "\x1b[2J[/x]"], 1),
        (["show", "Relu", "\x1b[2J[/x]"], 2),
        (["show", "--\x1b[2J[/x]"], 2),
        (["shapes", "\x1b[2J[/x]"], 2),
    ]:
        text = opframe(*arguments, status=status)
        assert "\x1b" not in text and "[2J[/x]" in text


def test_plugins_with_one_stem_and_spaces_both_load(opframe, write_plugin):
    first, second = write_plugin("First", "my ops/ops.py"), write_plugin("Second", "other öps/ops.py")
    like_a_module = write_plugin("Third", "json.py")
    load_plugins([first, second, first, like_a_module])
    assert {"First", "Second", "Third"} <= set(catalog.schemas)
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("more", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("def (", "SyntaxError"), ("of.kernel('Twise')", "did you mean 'Twice'")],
)
def test_a_broken_plugin_is_named_with_its_line(opframe, write_plugin, more, cause):
    text = opframe("list", "--plugin", write_plugin("Twice", more=more), status=1)
    assert cause in text and re.search(r"plugin\.py(:|, line )5", text) and "Traceback" not in text


def test_a_plugin_must_be_a_python_file(opframe, write_plugin):
    assert "does not exist" in opframe("list", "--plugin", "absent.py", status=2)
    assert ".py file" in opframe("list", "--plugin", write_plugin("Twice").with_suffix(".yaml"), status=1)


def test_an_installed_plugin_is_found_through_its_entry_point(write_plugin, fresh_python):
    site = write_plugin("Installed", "site/installed_ops.py").parent
    (info := site / "installed_ops-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: installed-ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[opframe.plugins]\ninstalled = installed_ops\n")
    code = "from opframe import ops; print(ops.Installed([1.0, 2.0])); from opframe.cli.main import main; main()"
    done = fresh_python("-c", code, "list", env={**os.environ, "PYTHONPATH": str(site)})
    assert done.stdout.startswith("[2. 4.]"), done.stderr
    assert rows(done.stdout)["Installed"][0] == "reference"


def test_bench_times_kernels_beside_the_reference_and_a_copy(opframe):
    text = opframe("bench", "Transpose", "--input", "X=4x5x6:float64", "--attr", "axes=2,0,1")
    assert text.startswith("Transpose(X: float64[4, 5, 6], axes=(2, 0, 1))")
    table = rows(text)
    assert table["reference"][-2] == "1.00×" and table["copy"][-1] == "100%"
    assert any(name.startswith("cpu.") and float(cells[0]) > 0 for name, cells in table.items())


def test_bench_draws_a_large_call_that_suits_the_attributes(opframe):
    call = opframe("bench", "ChannelShuffle", "--attr", "group=3", "--attr", "order=NHWC").splitlines()[0]
    n, h, w, c = map(int, re.search(r"\[(.*)\]", call)[1].split(","))
    assert n * h * w * c > 100_000 and c % 3 == 0 and "NHWC" in call


def test_bench_does_not_time_a_wrong_kernel(opframe, write_plugin):
    plugin = write_plugin("Twice", more="@of.kernel('Twice')\ndef wrong(X, Y):\n    Y[...] = X\n")
    assert "wrong differs from the reference" in opframe("bench", "Twice", "--plugin", plugin, "--input=X=9", status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--input", "Z=3"], 2, "has no input 'Z'"),
        (["--input", "X=Nx4"], 2, "plain numbers"),
        (["--attr", "group"], 2, "group=4"),
        (["--attr", "grup=2"], 1, "did you mean 'group'"),
        (["--input", "X=1x4x2", "--attr", "group=3"], 1, "C % group == 0"),
    ],
)
def test_bench_refuses_a_bad_call(opframe, arguments, status, cause):
    assert cause in opframe("bench", "ChannelShuffle", *arguments, status=status)


def test_show_and_bench_know_an_indexed_rule(opframe, monkeypatch):
    opframe("new", "Smooth")
    schema, plugin = Path("smooth_op.yaml"), Path("smooth_op.py")
    schema.write_text(schema.read_text().replace("Y: T[N, L]", "Y: T"))
    plugin.write_text(plugin.read_text().partition("@of.reference")[0])
    text = opframe("show", "Smooth", "--plugin", plugin)
    for part in ("rule gives the shape of Y", "X: derived from its rule", "cpu: generated from its indexed rule"):
        assert part in text
    monkeypatch.setattr("opframe.cli.bench_op._MOST_INTERPRETED", 10)
    text = opframe("bench", "Smooth", "--input=X=2x9")
    assert "not compared" in text and "rule" in rows(text) and "reference" not in rows(text)
