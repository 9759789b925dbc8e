"""The first step of `make gpu`: it names what this interpreter lacks, or runs one op. Its argument is on the path."""

import configparser
import importlib.metadata
import re
import sys
from pathlib import Path


def require_packages(folder):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    wanted = [*setup["options"]["install_requires"].split(), "numba-cuda", "pytest", "hypothesis"]
    missing = [one for one in wanted if not any(importlib.metadata.distributions(name=re.match(r"[\w-]+", one)[0]))]
    if missing:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{sys.executable} lacks packages. On a Linux machine with a network, run this in the checkout, "
            f"and bring {folder} along:\n  pip install --target {folder} --python-version {version} "
            f"--only-binary :all: --no-deps {' '.join(map(repr, missing))}"
        )


def run_one_op():
    import numpy as np

    import opframe as of
    from opframe import ops
    from opframe_kernels.cuda import compat

    try:
        compat.current_card()
    except of.DeviceError as error:
        sys.exit(str(error))
    found = ops.Add(compat.load().to_device(np.float32([1, 2])), 2).copy_to_host().tolist()
    if found != [3, 4]:
        sys.exit(f"[1, 2] + 2 gives {found} on the card")


if __name__ == "__main__":
    require_packages(sys.argv[1])
    run_one_op()
