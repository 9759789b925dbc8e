"""The code generator against the interpreter."""

import numpy as np
import pytest
from calls import data
from declaring import declared
from loops.defining import defined
from loops.random_rules import SCHEMA, random_inputs, random_rule
from rules import VISION, RuleCall, vision_call

import opframe as of
from opframe.schema import catalog
from opframe.schema.tensor import ArrayType
from opframe_kernels.cuda import compat
from opframe_kernels.cuda.loops import planning


def of_rule(*inputs, **attrs):
    return RuleCall(catalog.get("Rule"), list(inputs), attrs)


def typed(*shape, dtype="float32"):
    return ArrayType(shape, np.dtype(dtype))


@pytest.mark.parametrize("name", VISION)
def test_vision_rules_and_their_gradients(name, scale):
    call = vision_call(name, scale)
    call.assert_like_the_interpreter()
    call.backward().assert_like_the_interpreter()


def test_an_unwanted_output_is_left_out(scale):
    vision_call("SelectiveScan", scale).backward().assert_like_the_interpreter((False, False, True, False, True))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 40))])
def test_random_rules(seed):
    rng = np.random.default_rng(seed)
    order, dtype = ("NCHW", "NHWC")[seed % 2], np.float32 if seed % 3 else np.float64
    sizes = rng.permutation([1, 2, 3, 4] if compat.SIMULATED else [2, 3, 5, 37]).tolist()
    with declared(SCHEMA):
        of.indexed("RandomRule")(random_rule)
        for shape, is_wild in ((sizes, False), (sizes[::-1], True), (rng.permutation([0, 1, 2, 3]).tolist(), False)):
            inputs = random_inputs(rng, tuple(shape), dtype, order, is_wild)
            call = RuleCall(catalog.get("RandomRule"), inputs, {"seed": seed, "order": order})
            call.assert_like_the_interpreter()
            if not is_wild:
                call.backward().assert_like_the_interpreter()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64", "float32", "float64"])
def test_scatters_of_each_dtype_drop_what_is_outside(dtype):
    def rule(X, ids):
        (k,) = of.indices(*X.shape)
        return tuple(of.scatter(X[k], (ids[k],), (6,), combine, drop=True) for combine in ("sum", "max", "min"))

    x, ids = data(14, dtype=dtype), np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, -1, 6, 2**32, -(2**63)])
    if x.dtype.kind == "f":
        x[:8] = np.nan, 1, -2, -np.nan, -1, -3, -4, 2
    with defined(rule, f"{{X: {dtype}, ids: int64}}", f"{{A: {dtype}, B: {dtype}, C: {dtype}}}"):
        of_rule(x, ids).assert_like_the_interpreter()


def test_a_place_outside_a_tensor_is_refused():
    with defined(lambda X, ids: X[ids[(k := of.indices(*ids.shape)[0])]].tensor(k)):
        of_rule(data(3), np.array([2, 0])).assert_like_the_interpreter()
        with pytest.raises(of.Error, match="at 3, but that axis has a size of 3"):
            of_rule(data(3), np.array([2, 3])).results()


@pytest.mark.parametrize("reverse", [False, True])
def test_blocks_take_turns_at_the_tables_of_a_scan_that_reduces_its_state(scale, reverse, monkeypatch):
    def rule(X):
        n, t, s = of.indices(*X.shape)
        first, second = of.scan(lambda h: (X[n, t, s] + h[1].mean(s), np.tanh(h[0])), t, (0.5, 1), reverse)
        return (first - second).tensor(n, t, s)

    monkeypatch.setattr(planning, "SPARE_BYTES", 0)
    with defined(rule):
        of_rule(data(7, 3, 5 * scale)).assert_like_the_interpreter()
        of_rule(data(7, 3, 5 * scale)).backward().assert_like_the_interpreter()


def test_indices_divide_by_sizes_as_numpy_does():
    def rule(X):
        (k,), size = of.indices(11), X.shape[0]
        return ((k - 5) // size * 100 + (k - 5) % size).tensor(k)

    with defined(rule, outputs="{Y: int64}"):
        for size in (0, 1, 3):
            of_rule(data(size)).assert_like_the_interpreter()


def test_arithmetic_on_indices_may_pass_32_bits():
    with defined(lambda X: ((k := of.indices(*X.shape)[0]) * 60_000 * 60_000 // 7).tensor(k), outputs="{Y: int64}"):
        of_rule(data(5)).assert_like_the_interpreter()


def test_a_long_sum_keeps_its_small_terms():
    x = np.float32([2**24, *[1] * 4000])
    with defined(lambda X: X[(k := of.indices(*X.shape)[0])].sum(k).tensor()):
        assert abs(of_rule(x).results()[0] - x.sum(dtype=float)) < 300


def workspace_bytes(call):
    return sum(extra.type.nbytes for extra in call.planned().extras)


def test_a_sum_over_pairs_needs_memory_for_the_points_alone():
    def rule(P, Q):
        p, d, q = of.indices(*P.shape, Q.shape[0])
        return np.exp(-((P[p, d] - Q[q, d]) ** 2).sum(d)).sum(q).tensor(p)

    with defined(rule, "{P: 'T[p, D]', Q: 'T[q, D]'}"):
        call = of_rule(typed(100_000, 3), typed(100_000, 3))
        assert max(workspace_bytes(call), workspace_bytes(call.backward(typed))) < 64 << 20


def test_a_scan_keeps_only_a_part_of_its_states():
    N, L, D, S = 16, 2048, 2048, 16
    shapes = [(N, L, D), (N, L, D), (D, S), (N, L, S), (N, L, S)]
    call = RuleCall(catalog.get("SelectiveScan"), [typed(*shape) for shape in shapes], {})
    assert max(workspace_bytes(call), workspace_bytes(call.backward(typed))) < N * L * D * S * 4 // 3
