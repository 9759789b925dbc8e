"""Every kernel compiles for aarch64, and the tiles keep their sums in registers there. `make test-arm` runs some."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "kernels/cpu"
# An instruction, and how often an inner loop of the tallest tile has it. A lane's number shows that lanes are used.
TILES = {
    "strip.0": (r"fmla.*\.s\[3\]", 6 * 4),
    "strip.1": (r"fmla.*\.s\[3\]", 7 * 3),
    "strip.2": (r"fmla.*\.s\[3\]", 8 * 2),
    "strip.5": (r"fmla.*\.d\[1\]", 2 * 6 * 4),
    "integer_strip.0": (r"sdot.*\.4b\[3\]", 6 * 4),
    "integer_strip.1": (r"sdot.*\.4b\[3\]", 7 * 3),
    "integer_strip.2": (r"sdot.*\.4b\[3\]", 8 * 2),
    "integer_strip.4": ("addp", 5 * 4),
    "integer_strip.5": ("addp", 7 * 3),
    "attend.0": ("fmla", 8 * 3),
    "multiply_rows.0": ("fmla", 3 * 4),
    "narrow_groups.0": ("fmla", 3 * 4),
    "multiply_narrow.0": ("fmla", 8 * 4),
}


def inner_loops(assembly):
    """The runs of instructions from a label to a jump back to it."""
    return [loop for _, loop in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.\w+\t|cbn?z.* )\1\n", assembly, re.M)]


@pytest.mark.slow
def test_the_kernels_compile_for_aarch64(tmp_path):
    script = Path(__file__).with_name("compile_for_aarch64.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr

    sources = "".join(path.read_text(encoding="utf-8") for path in KERNELS.rglob("*.py"))
    tasks = set(re.findall(r"@task\n *def (\w+)", re.sub(r'(?s)""".*?"""', "", sources)))
    assert tasks - {path.name.partition(".")[0] for path in tmp_path.glob("*.s")} == set()
    assert [path.name for path in tmp_path.glob("*.ll") if re.search(r'llvm\.x86|"=[vx],', path.read_text())] == []

    for name, (instruction, least) in TILES.items():
        loops = inner_loops((tmp_path / f"{name}.s").read_text())
        assert max(len(re.findall(instruction, loop)) for loop in loops) >= least, name
        multiplying = [loop for loop in loops if len(re.findall("fmla|sdot|smull", loop)) >= 8]
        assert [line for loop in multiplying for line in re.findall(r".*\t[qds]\d.*\[sp.*", loop)] == [], name
