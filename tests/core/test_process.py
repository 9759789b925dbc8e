"""The process that opframe lives in: threads, forks, signals, caches and older CPUs."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opframe as of
from opframe import ops

ROOT = Path(__file__).parents[2]
PRELUDE = "import numpy as np, opframe as of\nfrom opframe import ops\n"
TRANSPOSE = "x = np.arange(2.0**20).reshape(1024, -1); print((ops.Transpose(x) == x.T).all())"


def start(code, cwd=None, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, cwd=cwd)


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return output.strip()


def test_one_compiled_net_from_eight_threads(rng):
    net, weights = of.Net(), rng.random((64, 64), "float32")
    net.output("y", ops.Transpose(ops.Relu(ops.FC(net.input("x", ("N", 64)), net.param("w", weights))) + 1))
    run = of.compile(net)

    def worst_error(seed):
        x = np.random.default_rng(seed).random((300 + seed % 3, 64), "float32")
        return max(np.abs(run({"x": x})["y"] - (x @ weights.T + 1).T).max() for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(worst_error, range(16))) < 1e-4


def test_no_update_is_lost_between_threads():
    net = of.Net()
    steps = net.param("steps", np.zeros(50_000, "int64"))
    net.update(steps, steps + 1)
    step = of.compile(net)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: step({}), range(200)))
    assert (net.params["steps"] == 200).all()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_after_kernels_have_run(method):
    code = f"""
    import multiprocessing
    x = np.arange(2.0**20).reshape(1024, -1)
    ops.Transpose(x)
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(all((y == x.T).all() for y in pool.map(ops.Transpose, [x] * 4)))
    """
    assert output_of(start(code)) == "True"


def test_a_fork_while_other_threads_train_and_compile(tmp_path):
    code = """
    import os, signal, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    net = of.Net()
    for name in "abcd":
        param = net.param(name, np.zeros(200_000, "int64"))
        net.update(param, param + 1)
    step = of.compile(net)
    step({})

    def train():
        while True:
            step({})

    def compile_kernels():
        for number in range(10**9):
            net = of.Net()
            y = net.input("x", (9,))
            for bit in f"{number:b}":
                y = ops.Abs(y) if bit == "1" else ops.Floor(y)
            net.output("y", y)
            str(of.compile(net))

    for work in (train, compile_kernels):
        threading.Thread(target=work, daemon=True).start()
    statuses = []
    for _ in range(5):
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            step({})
            in_step = len(np.unique(list(net.params.values()))) == 1
            os._exit(not (in_step and ops.Swish(np.zeros(3), alpha=2)[0] == 0))
        statuses.append(os.waitpid(child, 0)[1])
    print(statuses, flush=True)
    os._exit(0)
    """
    assert output_of(start(code, OPFRAME_CACHE_DIR=str(tmp_path))) == "[0, 0, 0, 0, 0]"


def test_ctrl_c_leaves_the_params_in_step():
    code = """
    net = of.Net()
    for name in "abcdefgh":
        param = net.param(name, np.zeros(20_000, "int64"))
        net.update(param, param + 1)
    step = of.compile(net)
    step({})
    try:
        print("ready", flush=True)
        while True:
            step({})
    except KeyboardInterrupt:
        step({})
        print(len(np.unique(list(net.params.values()))))
    """
    process = start("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + textwrap.dedent(code))
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "1"


def test_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    assert output_of(start(TRANSPOSE, OPFRAME_CACHE_DIR=str(tmp_path / "file" / "cache"))) == "True"


def test_a_cache_filled_by_two_at_once_and_then_damaged(tmp_path):
    both = [start(TRANSPOSE, OPFRAME_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output_of(process) for process in both] == ["True", "True"]
    files = list(tmp_path.iterdir())
    assert files and all(path.suffix == ".o" for path in files)
    files[0].write_bytes(files[0].read_bytes()[:100])
    assert output_of(start(TRANSPOSE, OPFRAME_CACHE_DIR=str(tmp_path))) == "True"


def test_a_sound_cache_file_under_anothers_name(tmp_path):
    code = "x = np.full(1, 2.0); print(ops.Neg(x)[0], ops.Abs(x)[0])"
    assert output_of(start(code, OPFRAME_CACHE_DIR=str(tmp_path))) == "-2.0 2.0"
    first, second = tmp_path.glob("loop-*.o")
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert output_of(start(code, OPFRAME_CACHE_DIR=str(tmp_path))) == "-2.0 2.0"


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_huge_padding_under_a_cap_on_memory():
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (5 << 30, 5 << 30))
    try:
        ops.MaxPool(np.ones((1, 1, 4), "float32"), kernel=2, pad=2**31 - 1)
    except of.DeviceError as error:
        print(error)
    """
    assert "no memory" in output_of(start(code, OPENBLAS_NUM_THREADS="1"))


@pytest.mark.slow
def test_an_upgrade_of_a_callee_outdates_the_cache(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "opframe_kernels")
    code = "print(ops.MatMul(np.ones((8, 2), 'f'), np.ones((2, 16), 'f'))[0, 0])"
    options = {"cwd": tmp_path, "OPFRAME_CACHE_DIR": str(tmp_path / "cache")}
    assert output_of(start(code, **options)) == "2.0"
    simd = tmp_path / "opframe_kernels/cpu/native/simd.py"
    simd.write_text(simd.read_text().replace("a.type, a, b, c)", "a.type, e.builder.fneg(a), b, c)"))
    assert output_of(start(code, **options)) == "-2.0"


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="narrows x86 features")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma,+f16c"])
def test_an_older_cpu(features):
    if "avx2" in features and "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("every other test already runs on AVX2 or less")
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    tests = [ROOT / "tests/core" / name for name in ("test_edge_cases.py", "test_against_pytorch.py")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "not float64", *tests], env=environment, cwd=ROOT
    )
    assert done.returncode == 0


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_shapes():
    code = """
    import resource
    net = of.Net()
    x = net.input("x", ("N", "C"))
    net.output("y", ops.Softmax(ops.Transpose(x * 2)))
    run, peaks = of.compile(net), []
    for count in range(10_000):
        batch = np.ones((count % 101 + 2, count // 101 + 2), "float32")
        run({"x": batch}), ops.Transpose(batch)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print((peaks[-1] - peaks[3000]) // 1024)
    """
    assert int(output_of(start(code))) < 20
