"""The bridge as a guest in PyTorch's process: its threads, its workers and its streams."""

import contextlib
import multiprocessing
import runpy
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opframe as of
from opframe.runtime.devices import get_device

torch = pytest.importorskip("torch")

from opframe.interop.torch import running, torch_op  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"


def transposes_rightly(start):
    x = np.arange(start, start + 300 * 500, dtype="float32").reshape(300, 500)
    return np.array_equal(torch_op("Transpose")(torch.from_numpy(x)), x.T)


@pytest.mark.parametrize("theirs, ours", [(1, 2), (2, 3), (3, 2)])
def test_any_two_thread_counts_work_and_stay(theirs, ours):
    before = torch.get_num_threads(), of.get_num_threads()
    try:
        torch.set_num_threads(theirs)
        of.set_num_threads(ours)
        with ThreadPoolExecutor(3) as callers:
            assert transposes_rightly(0) and all(callers.map(transposes_rightly, range(12)))
        assert (torch.get_num_threads(), of.get_num_threads()) == (theirs, ours)
    finally:
        torch.set_num_threads(before[0])
        of.set_num_threads(before[1])


@pytest.mark.slow
def test_kernels_run_on_pytorchs_threads():
    script = """if True:
        import threading, torch, opframe as of
        torch.set_num_threads(3)
        of.set_num_threads(2)
        from opframe.interop.torch import torch_op
        torch_op("Transpose")(x := torch.ones(500, 500))
        assert threading.active_count() == 1 and torch.get_num_threads() == 3
        of.ops.Transpose(x)
        assert threading.active_count() == 2
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_work_after_the_parent_has():
    assert transposes_rightly(0)
    loader = torch.utils.data.DataLoader(
        range(3), batch_size=None, collate_fn=transposes_rightly, num_workers=1, multiprocessing_context="fork"
    )
    assert list(loader) == [True] * 3
    with multiprocessing.get_context("fork").Pool(1) as pool:  # where PyTorch still claims several threads
        assert pool.apply_async(transposes_rightly, [1]).get(timeout=120)


def test_cuda_work_is_handed_pytorchs_current_stream(monkeypatch):
    """The CPU stands in for the card."""
    events, card, empty = [], torch.device("cuda", 1), torch.empty

    @contextlib.contextmanager
    def noting(what):
        events.append(("enter", what))
        yield
        events.append(("leave", what))

    class Card(type(get_device("cpu"))):
        using = staticmethod(noting)

        def adopt(self, tensor, what):
            events.append(what)
            return tensor.numpy()

    monkeypatch.setattr(running, "get_device", lambda name: {"cuda": Card()}[name])
    monkeypatch.setattr(torch.cuda, "device", noting)
    monkeypatch.setattr(torch.cuda, "current_stream", {card: types.SimpleNamespace(cuda_stream=77)}.get)
    monkeypatch.setattr(
        torch, "empty", lambda *shape, dtype, device: events.append(device) or empty(*shape, dtype=dtype)
    )
    x = torch.randn(3, 2, dtype=torch.complex64, requires_grad=True).T.conj()
    (y,) = running.run(torch_op("Transpose")._route([x]).graph, (), [x], card)
    torch.testing.assert_close(y, x.T)
    assert events == [("enter", card), ("enter", 77), card, "an input", "a result", ("leave", 77), ("leave", card)]


@pytest.mark.slow
def test_the_examples(capsys):
    runpy.run_path(str(EXAMPLES / "torch_unfold_3d.py"), run_name="__main__")
    assert "from up to 8 patches" in capsys.readouterr().out
    assert runpy.run_path(str(EXAMPLES / "torch_spatial_transformer.py"))["main"]() > 0.8
