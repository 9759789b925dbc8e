"""Containers, the cache's limit, the checks at start-up, and compiling only what runs."""

import hashlib
import os
import time
from unittest import mock

import numpy as np
import pytest

import opframe as of
from opframe import system
from opframe.runtime import code_cache, threads
from opframe_kernels.cpu.native import cache, forking, frontend, tasks
from opframe_kernels.cpu.native.threads import Program

V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "35 10", "sys/fs/cgroup/a/b/cpu.max": "9 1"}, 3),
        ({"proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x", V1 + "quota_us": "4", V1 + "period_us": "1"}, 4),
        ({"proc/self/cgroup": "4:cpu,cpuacct:/", V1 + "quota_us": "-1", V1 + "period_us": "100000"}, 64),
        ({}, 64),
    ],
)
def test_a_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "allowed_cores", lambda: set(range(64)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("openmp", "numba", "count"), [("3", "", 3), ("4,2", "5", 4), ("9", " 2", 2), ("0", "many", 7), ("9999", "", 256)]
)
def test_the_usual_variables_set_the_threads(openmp, numba, count, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 7)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    assert threads._default_threads() == count


def test_the_cache_keeps_to_its_limit_and_to_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFRAME_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code_cache, "LARGEST_BYTES", 10_000)
    (tmp_path / "notes.o").write_bytes(bytes(20_000))
    keys = [hashlib.sha256(bytes([k])).digest() for k in range(30)]
    for age, key in enumerate(keys):
        code_cache.write("loop", key, bytes(1000))
        os.utime(code_cache._path("loop", key), (age, age))
        assert code_cache.read("loop", keys[0])
    assert code_cache.read("loop", keys[-1]) and not code_cache.read("loop", keys[1])
    assert 25_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 30_000


@pytest.mark.parametrize("name", ["ARRAY_DATA", "TUPLE_ITEMS"])
def test_another_memory_layout_is_refused(name, monkeypatch):
    monkeypatch.setattr(tasks, name, getattr(tasks, name) - 1)
    with pytest.raises(of.DeviceError, match=r"memory layout.*NumPy"):
        tasks.check_layouts()


def test_a_numba_without_the_overridden_methods_is_refused(monkeypatch):
    monkeypatch.delattr(frontend.CPUCodeLibrary, "_optimize_functions")
    with pytest.raises(of.DeviceError, match="through _optimize_functions, which Numba"):
        frontend.check_numba()


def filling_step(value):
    @tasks.task
    def fill(begin, end, y):
        y[begin] = value

    return tasks.Step(fill, 1, tasks.Buffer(0, "int64"))


def test_only_what_a_living_program_reaches_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFRAME_CACHE_DIR", str(tmp_path))
    steps, y = [filling_step(value) for value in range(7)], np.zeros(1, "int64")
    Program(steps[:1], 1)
    programs = [Program([step], 1) for step in steps[2:]]
    for value, program in enumerate(programs, 2):
        program(y)
        assert y[0] == value and len(list(tmp_path.glob("fill-*"))) == 5
    assert steps[1].entry in cache.pending
    Program(steps[1:2], 1)(y)
    assert y[0] == 1 and len(list(tmp_path.glob("fill-*"))) == 6


def test_code_that_fails_to_compile_stops_only_the_programs_that_need_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFRAME_CACHE_DIR", str(tmp_path))
    step, y = filling_step(7), np.zeros(1, "int64")
    broken = Program([step], 1)
    with monkeypatch.context() as patch:
        patch.setattr(step.task, "module", failing := mock.Mock(side_effect=MemoryError))
        for value in (8, 9):
            Program([filling_step(value)], 1)(y)
            assert y[0] == value and failing.call_count <= 1
        for _ in range(2):
            with pytest.raises(MemoryError):
                broken(y)
    broken(y)
    assert y[0] == 7 and step.entry not in cache.pending


@pytest.mark.skipif(not system.CAN_FORK, reason="there is no fork")
@pytest.mark.parametrize("fate", [lambda job: os._exit(1), lambda job: time.sleep(60)], ids=["dies", "hangs"])
def test_a_child_that_fails_holds_nothing_up(fate, monkeypatch):
    monkeypatch.setattr(forking, "_PATIENCE_SECONDS", 0.1)
    done = []
    forking.in_children(1, range(9), fate, lambda job: done.append(job) or time.sleep(0.01))
    assert len(done) == len(set(done)) >= 8
