import subprocess
import sys

import pytest
from declaring import forgetting_new_ops

from opframe.cli.main import main


@pytest.fixture
def opframe(tmp_path, monkeypatch, capsys):
    """The command, run in this process in an empty folder. Its plugins are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["opframe", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        out, err = capsys.readouterr()
        assert leaving.value.code == status, out + err
        return err if status else out

    with forgetting_new_ops():
        yield run
    for name, module in list(sys.modules.items()):
        if module and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def fresh_python(tmp_path):
    def run(*arguments, **options):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, **options)

    return run


@pytest.fixture
def write_plugin(tmp_path):
    """Writes an op that doubles its input, and gives the Python file."""

    def write(name, file="plugin.py", gradient="2 * dY", doc="Twice.", more=""):
        path = tmp_path / file
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".yaml").write_text(
            f'{name}:\n  doc: "{doc}"\n  types: {{T: float}}\n  inputs: {{X: "T[*S]"}}\n  outputs: {{Y: "T[*S]"}}\n'
            + (f"  gradient: {{X: {gradient}}}\n" if gradient else "")
        )
        path.write_text(
            "from pathlib import Path\nimport opframe as of\nof.load_ops(Path(__file__).with_suffix('.yaml'))\n"
            f"of.reference('{name}')(lambda X: 2 * X)\n{more}"
        )
        return path

    return write
