import runpy

import numpy as np
import pytest
from PIL import Image

from examples import shufflenet, spatial_transformer


def test_the_demo_reaches_its_accuracy(capsys):
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("examples.digits", run_name="__main__")
    assert ending.value.code == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Im2Col", "ChannelShuffleGradient", "match finite differences"))


@pytest.mark.slow
def test_the_transformer_beats_the_same_net_without_it(tmp_path):
    accuracy = spatial_transformer.main(800, tmp_path / "digits.png")
    assert accuracy["transformer"] > accuracy["plain"] + 0.05
    assert np.ptp(Image.open(tmp_path / "digits.png")) > 200


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "steps", "tolerance"), [("float32", 3, 1e-3), ("float64", 6, 1e-8)])
def test_shufflenet_follows_pytorch_step_for_step(dtype, steps, tolerance):
    ours, theirs = zip(*shufflenet.main(steps, dtype))
    np.testing.assert_allclose(ours, theirs, tolerance)
