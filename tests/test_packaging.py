import configparser
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    folders = [path.parent.relative_to(ROOT) for top in ("opframe", "kernels") for path in (ROOT / top).rglob("*.py")]
    found = {".".join(folder.parts).replace("kernels", "opframe_kernels", 1) for folder in folders}
    assert set(settings["options"]["packages"].split()) == found | {"opframe.data"}
    assert not list(ROOT.glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(source, tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", clone)
        (target,) = (tmp_path / "dist").iterdir()
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            run("git", *step, cwd=clone)
        target = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    # The wheel brings its own dependencies, which proves their list; the other borrows this environment's.
    options = [] if source == "wheel" else ["--no-deps"]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *options, target)
    if source == "git":
        (next((tmp_path / "env/lib").glob("*/site-packages")) / "borrowed.pth").write_text(
            sysconfig.get_path("purelib")
        )
    shutil.rmtree(clone)

    assert run(python, "-c", "import opframe; print(opframe.__file__)").startswith(str(tmp_path))
    assert run(python, "-c", "from opframe import ops; print(ops.Transpose([[1, 2]]).tolist())") == "[[1], [2]]\n"
    run(tmp_path / "env/bin/opframe", "new", "Mine")
    (plugin,) = tmp_path.glob("*.py")
    assert "Mine" in run(tmp_path / "env/bin/opframe", "check", "--plugin", plugin, "Mine")
