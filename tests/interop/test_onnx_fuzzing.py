"""A damaged or odd ONNX file is either read, or refused with an `of.Error`."""

import random

import onnx_fuzzing
import pytest

import opframe as of


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 6000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_mutated_model_gives_only_our_errors(tmp_path, seeds):
    path, loaded = tmp_path / "m.onnx", 0
    for seed in seeds:
        rng = random.Random(seed)
        path.write_bytes(onnx_fuzzing.mutated(rng.choice(onnx_fuzzing.SEEDS), rng))
        try:
            net = of.load(path)
        except of.Error as error:
            assert "m.onnx" in str(error), seed
        else:
            assert str(net) and net.to_dot(), seed
            loaded += 1
    assert 0.05 < loaded / len(seeds) < 0.6
