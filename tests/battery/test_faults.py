"""The battery passes right ops, and catches each wrong one by the property that should."""

import pytest
from zoo import MAKERS, defined

import opframe as of
from opframe.battery import checking, worker

WRONG = [
    ("PixelShuffle", "shape rule", "shapes"),
    ("PixelShuffle", "missing requirement", "shapes"),
    ("PixelShuffle", "only NHWC", "kernels"),
    ("PixelShuffle", "imaginary part", "kernels"),
    ("PixelShuffle", "through float", "kernels"),
    ("PixelShuffle", "inverse permutation", "gradient"),
    ("TemporalShift", "edge not cleared", "memory"),
    ("TemporalShift", "attribute ignored", "kernels"),
    ("TemporalShift", "batch of clips", "kernels"),
    ("TemporalShift", "gradient not reversed", "gradient"),
    ("BoxFilter", "output not zeroed", "memory"),
    ("BoxFilter", "padded edge", "kernels"),
    ("BoxFilter", "stride and dilation swapped", "kernels"),
    ("BoxFilter", "one stride for both axes", "kernels"),
    ("BoxFilter", "end pad for begin pad", "kernels"),
    ("BoxFilter", "= for +=", "gradient"),
    ("BoxFilter", "gradient not zeroed", "gradient"),
    ("ScaledTanh", "output dtype", "shapes"),
    ("ScaledTanh", "vector remainder", "memory"),
    ("ScaledTanh", "parallel remainder", "memory"),
    ("ScaledTanh", "input overwritten", "memory"),
    ("ScaledTanh", "float32 arithmetic", "kernels"),
    ("ScaledTanh", "float32 attribute", "kernels"),
    ("ScaledTanh", "early saturation", "kernels"),
    ("ScaledTanh", "strides ignored", "layouts"),
    ("ScaledTanh", "needs writable inputs", "layouts"),
    ("ScaledTanh", "stale cache", "repeats"),
    ("ScaledTanh", "thread count", "repeats"),
    ("ScaledTanh", "gradient 0.1% off", "gradient"),
    ("ScaledTanh", "attribute missing from gradient", "gradient"),
    ("ScaledTanh", "float32 backward kernel", "gradient"),
    ("ScaledTanh", "second gradient", "second gradient"),
    ("ScaledTanh", "not linear", "linearity"),
    ("Double", "write past the end", "memory"),
    ("Double", "write before the start", "memory"),
    ("Double", "read past the end", "memory"),
    ("Double", "segfault", "memory"),
    ("Double", "hang", "memory"),
    ("Double", "float32 gradient 0.1% off", "gradient"),
    ("ChannelScale", "optional input required", "memory"),
    ("ChannelScale", "reference differs in NHWC", "orders"),
    ("ChannelScale", "not summed over the batch", "gradient"),
    ("SegmentSum", "empty input", "memory"),
    ("SegmentSum", "repeated indices", "kernels"),
    ("RowMax", "unwanted output written", "memory"),
    ("RowMax", "starts at 0", "kernels"),
    ("RowMax", "last of a tie", "kernels"),
    ("RowMax", "NaN dropped", "extremes"),
    ("RmsNorm", "epsilon outside the root", "calls"),
    ("Gain", "bias before the weights", "facts"),
    ("RunningSum", "fixed axis", "facts"),
    ("Roll", "negative attribute", "kernels"),
    ("MatrixProduct", "second block", "kernels"),
    ("MatrixProduct", "packed weights", "kernels"),
    ("MatrixProduct", "clip before addend", "kernels"),
    ("MatrixProduct", "not fit for in place", "kernels"),
    ("Quantise", "halves round up", "kernels"),
    ("LogRatio", "gradient on a narrow domain", "gradient"),
    ("Halve", "symbolic shape", "shapes"),
]
# A longer run starts with the cases of a shorter one, so what few cases catch, the default number does too.
FEW = 15
NEED_MORE = {"through float", "imaginary part", "empty input", "halves round up"}
RUNS = [(0, FEW), *(pytest.param(seed, None, marks=pytest.mark.slow) for seed in range(3))]


@pytest.fixture(autouse=True)
def forks_only_where_it_must(request, monkeypatch):
    """A fresh process loads its kernels again, which would be most of the time of the quick runs."""
    given = request.node.callspec.params
    if given["cases"] and given["family"] != "Double":
        monkeypatch.setattr(checking, "Worker", lambda apart: worker.Worker(apart=False))


@pytest.mark.parametrize(("seed", "cases"), RUNS)
@pytest.mark.parametrize("family", MAKERS)
def test_a_right_op_passes(family, seed, cases):
    with defined(family) as op:
        report = of.check(op, device="cpu", seed=seed, cases=cases)
    assert [outcome.property for outcome in report.unchecked] == ["gradient"] * (family == "RowMax"), report


@pytest.mark.parametrize(("seed", "cases"), RUNS)
@pytest.mark.parametrize(("family", "bug", "expected"), WRONG)
def test_a_wrong_op_is_caught_and_its_snippet_reproduces(monkeypatch, family, bug, expected, seed, cases):
    if bug == "hang":
        monkeypatch.setattr(worker, "CPU_SECONDS", 0.3)
    with defined(family, bug) as op:
        with pytest.raises(of.Error) as caught:
            of.check(op, device="cpu", seed=seed, cases=None if bug in NEED_MORE else cases)
        failures = {failure.property: failure for failure in caught.value.report.failures}
        assert expected in failures, str(caught.value)
        with pytest.raises(of.Error) as again:
            exec(failures[expected].snippet, {})
    assert expected in [failure.property for failure in again.value.report.failures], str(again.value)
