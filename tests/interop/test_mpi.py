"""MPI starts only in child processes, so that this one can still fork and launch."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opframe as of
from opframe import ops

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
RANKS = Path(__file__).with_name("mpi_ranks.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_distributed.py"
SCENARIOS = [
    "collectives",
    "shards",
    "clipping",
    "resuming",
    "communicators",
    "noise_and_statistics",
    "hand_written_updates",
]

needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


def python(*arguments, ranks=None):
    return [*([MPIEXEC, "-n", str(ranks)] if ranks else []), sys.executable, *map(str, arguments)]


def finished(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=300)[0]
        finally:
            job.terminate()  # which mpiexec passes on to its ranks
    return job.returncode, output


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return finished(python(RANKS, tmp_path_factory.mktemp("job"), *SCENARIOS, ranks=2))[1]


@needs_mpi
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(two_ranks, scenario):
    assert all(f"{scenario} passed on rank {rank}" in two_ranks for rank in (0, 1)), two_ranks


@needs_mpi
@pytest.mark.parametrize(
    "scenario, messages",
    [
        ("failing", ["Rank 1 of 2 failed", "ShapeError: the input 'x' is float64[N, 3]"]),
        ("exiting", ["the data is gone", "rank 1 has ended"]),
        ("exiting_at_once", ["rank 0 is in a collective, but rank 1 has ended"]),
        ("exiting_from_a_group", ["rank 1 is in a collective, but rank 0 has ended"]),
    ],
)
def test_one_ranks_end_is_the_jobs_end(tmp_path, scenario, messages):
    status, output = finished(python(RANKS, tmp_path, scenario, ranks=2))
    assert status != 0 and all(message in output for message in messages), output


@needs_mpi
def test_a_rank_that_ends_does_not_disturb_one_without_opframe():
    script = """if True:
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank:
            import opframe.interop.mpi
    """
    assert finished(python("-c", script, ranks=2)) == (0, "")


@needs_mpi
def test_the_example_resumes_after_it_is_killed(tmp_path):
    checkpoint = tmp_path / "digits.safetensors"
    options = [EXAMPLE, "--checkpoint", checkpoint, "--every", 20, "--steps"]
    with subprocess.Popen(python(*options, 10**9, ranks=2), stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline().startswith("step 20:")
        finally:
            job.send_signal(signal.SIGTERM)
        job.communicate()
    reached = of.load(checkpoint).metadata["step"]
    status, output = finished(python(*options, reached + 30, ranks=2))
    assert status == 0 and f"Resuming after step {reached}" in output and "on rank 0 of 2" in output, output
    assert float(output.split()[-1]) < 1e-4


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 3])
def test_the_example_on_other_numbers_of_ranks(ranks):
    status, output = finished(python(EXAMPLE, "--steps", 30, ranks=ranks))
    assert status == 0 and f"on rank 0 of {ranks or 1}" in output, output


@needs_mpi
def test_mpi_starts_only_with_data_parallel_which_refuses_nonsense():
    script = """if True:
        import sys, numpy, pytest, opframe as of
        from opframe.interop.mpi import data_parallel
        assert of.ops.Allreduce(numpy.ones(2)).tolist() == [1, 1] and "mpi4py" not in sys.modules
        for arguments, message in [([of.Net()], "training net"), (["a"], "needs a Net"), ([of.Net(), 0], "comm")]:
            with pytest.raises(of.GraphError, match=message):
                data_parallel(*arguments)
    """
    assert finished(python("-c", script)) == (0, "")


def test_one_rank_has_no_other_root():
    with pytest.raises(of.ShapeError, match="root < 1, the number of ranks, but root = 1"):
        ops.Broadcast(np.ones(2), root=1)
