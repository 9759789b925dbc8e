"""The checks for other systems also run on this one, so that they keep up with the code and the docs."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_platform_checks_pass_here():
    checks = Path(__file__).with_name("check_platform.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", checks, "-k", "not commands"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
