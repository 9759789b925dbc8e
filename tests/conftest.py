import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")

SHARED = Path(os.environ.get("SHARED") or Path(__file__).parents[2] / "shared")


@pytest.fixture
def shared(request):
    """The folder of outside test data, which a clone need not have."""
    if not (SHARED / "caffe2").is_dir():
        pytest.skip(f"{request.node.name} needs the test data in {SHARED}")
    return SHARED


@pytest.fixture
def rng():
    return np.random.default_rng(0)
