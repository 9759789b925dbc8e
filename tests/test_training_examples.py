import runpy

import numpy as np
import pytest
from declaring import forgetting_new_ops
from PIL import Image

from examples import shufflenet, spatial_transformer


def test_the_demo_reaches_its_accuracy(capsys):
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("examples.digits", run_name="__main__")
    assert ending.value.code == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Im2Col", "ChannelShuffleGradient", "match finite differences"))


def test_the_deformable_convolution_learns_and_relies_on_its_offsets():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make tiny layers crawl
    try:
        with forgetting_new_ops():
            learned, rigid = runpy.run_module("examples.torch_deformable_conv")["main"]()
    finally:
        torch.set_num_threads(threads)
    # The offsets start at 0, and only the rule's gradient can move them.
    assert learned > 0.85 and rigid < learned - 0.05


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
