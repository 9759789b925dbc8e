"""Seeded wrong rules: each is a correct rule in which an expression or two have been replaced by a slip."""

import ast
import math
import random

import numpy as np

import opframe as of

SCHEMA = """
WrongRule:
  types: {T: float}
  inputs: {X: "T[N, C]", W: "T[C, 3]", ids: "int64[N]"}
  outputs: {Y: T}
"""
FILE = "the_authors_file.py"
_HEAD = """
def rule(X, W, ids):
    i, j, k = of.indices(*X.shape, 3)
    N, C = X.shape
    x = X[i, j]
"""
_BODIES = [
    "return (x * W[j, k]).sum(j).tensor(i, k)",
    "e = np.exp(x - x.max(j)); return (e / e.sum(j)).tensor(i, j)",
    "return (X.padded(0)[i + k - 1, j] * W[j, k]).mean(k).tensor((i, j))",
    "return np.where(x > 0, X[ids[i], j], X[x.argmax(i), C - 1 - j]).tensor(j, i)",
    "return of.scatter(x, (ids[i], j), (N, C), 'sum', False)",
    "m = of.scatter(x, (ids[i] - 1, j), X.shape, combine='max', drop=True); return (x - m[i, j]).tensor(i, j)",
    "return of.scan(lambda h: W[j, 0] * h + x, i, 0, False).tensor(i, j)",
    "return of.scan(lambda h: (h[0] + 1, h[1].mean(j) + X.padded()[h[0], j]), i, (0, W[j, 1]))[1].tensor(i, j)",
    "(p,) = of.indices((N + 1) // 2); t = (x * 2).tensor(i, j); return t[2 * p, j].prod(j).tensor(p)",
    "return X.padded(-1.5)[np.clip(np.floor(x * 3).astype('int64'), 0, N), (j + k) % C].min(k).tensor(i, j)",
]
# `_` stands for the expression that is replaced.
_SLIPS = """
i; j; k; x; N; C; X; W; ids; ids[i]; X.shape; X.padded(); X.padded; X.dtype; (i, j); (i, i); [j]; (); ((i, j), k)
None; ...; True; 0; -1; 1; 7; 0.5; -0.0; 1e30; 1e400; math.nan; 2j; 'max'; b'1'; {}; {i}; float; np.exp; range(3)
2**31; 2**62; 2**63; -2**63; 2**64; 10**30; 10**400; np.uint64(2**63); np.float16(2); np.True_; np.ones(3); np.ones(())
_ + 1; _ - 1; -_; ~_; _ / 2; _ / 0; _ // 0; _ % 0; _ // (N - N); N // _; i // _; _ % -2; _ ** -1; _ ** 0.5; x ** _
_ * 2**62; _ + 2**63; _ * 10**30; _ - 10**400; _ * 2**62 * 2**62; _ << 70; x >> _; _ & 1; _ @ x; _ * ids[i]
_ * N; _ - 9
_ > 0; _ == x; _ != None; 0 < _ < 1; _ and x; not _; (x if _ else 0); _ in (0, 1); _ * i; _ * x; divmod(_, 2); (_, _)
len(_); int(_); float(_); list(_); sum(_); max(_, 0); abs(_); round(_); round(_, 2); math.sqrt(_); [1, 2][_]; {0: 1}[_]
sum(x for n in range(_)); [n for n in _]; format(_, '.2f'); _(); _[0]; _[:]; _[i]; _[i, j]; _[i, j, k]; _[None]
_.T; _.shape
np.sum(_); np.dot(_, _); np.array(_); np.array([_, _]); np.stack([_, _]); np.zeros(_); np.arange(_); np.where(_)
np.add.reduce(_); np.add(_, 1, dtype='int8'); np.add(_, 1, where=False); np.exp(_, out=np.ones(())); np.float32(_)
np.sqrt(_); np.maximum(_, 1); np.clip(_, None, None); np.round(_, 400); np.sign(_); np.select([_], []); np.ones_like(_)
of.ops.Relu(_); of.ops.Softmax(_); of.ops.Add(_, X); of.ops.Cast(_, to='int8'); of.Size('M'); _ + of.Size('M')
_.astype(bool); _.astype('uint64'); _.astype('int8'); _.astype('float16'); _.astype(complex); _.astype(str)
_.sum(); _.sum(0); _.sum(i); _.sum(i, i); _.sum(axis=0); _.max(k); _.prod(j); _.mean(()); _.argmax(i); _.argmin((i, j))
_.tensor(); _.tensor(i); _.tensor(i, j); _.tensor(i, j, k)[i, j, k]; _.tensor(i, j).padded(x)[j, i]; X.padded(_)[j, i]
of.indices(_); of.indices(_)[0]; x.sum(*of.indices(_)); X[_, j]; X.padded()[_, _]; of.indices(N - 9)[0]
of.scatter(_, i, N); of.scatter(x, _, N)[i]; of.scatter(x, i, _); of.scatter(_, (), ())[()]
of.scatter(_, j, 1, 'min')[0]; of.indices(0)[0]
of.scan(_, i); of.scan(lambda s: _, i); of.scan(lambda s: s + _, j); of.scan(lambda s: s, _); of.scan(lambda s: s, k, _)
of.scan(lambda s: s + of.indices(2)[0], i); of.scan(lambda s: (s + _).sum(i), i); of.scan(lambda s: s > _, i, 0.5)
state_of(i); _ + state_of(i); np.where(_, 1); np.where(_ == 0, x, 1); _.exp(); _.float()
"""
SLIPS = [slip.strip() for slip in _SLIPS.replace("\n", ";").split(";") if slip.strip()]


def inputs(rng):
    n, c = rng.choice([0, 1, 4, 5], 2, p=[0.05, 0.1, 0.45, 0.4])
    ids = rng.choice([-(2**63), 2**63 - 1, -1, 2**32, 0], n) if rng.random() < 0.2 else rng.permutation(n)
    return [rng.standard_normal((n, c), np.float32), rng.standard_normal((c, 3), np.float32), ids]


def source(seed):
    """The text of a rule. Some slips are harmless, so about one in eight is still a valid one."""
    rng = random.Random(seed)
    tree = ast.parse(_HEAD + "    " + rng.choice(_BODIES))
    for _ in range(rng.choice([1, 1, 2])):
        body = [node for line in tree.body[0].body[3:] for node in ast.walk(line)]
        fixed = {node.func for node in body if isinstance(node, ast.Call)} | {n for n in body if _is_module(n)}
        read = [node for node in body if isinstance(node, ast.expr) and not isinstance(node, ast.Slice)]
        old = rng.choice([n for n in read if n not in fixed and not isinstance(getattr(n, "ctx", 0), ast.Store)])
        slip = ast.parse(rng.choice(SLIPS), mode="eval").body
        slip = _Replacing(lambda node: getattr(node, "id", "") == "_", old).visit(slip)
        tree = ast.parse(ast.unparse(_Replacing(lambda node, old=old: node is old, slip).visit(tree)))
    return ast.unparse(tree)


def _is_module(node):
    return getattr(node, "id", "") in ("np", "of", "math")


class _Replacing(ast.NodeTransformer):
    def __init__(self, matches, replacement):
        self.matches, self.replacement = matches, replacement

    def visit(self, node):
        return self.replacement if self.matches(node) else self.generic_visit(node)


def _state_of(t):
    """A scan's state, which has escaped from its step."""
    states = []
    of.scan(lambda h: states.append(h) or h + 1, t)
    return states[-1]


def rule_of(text):
    names = {"np": np, "of": of, "math": math, "state_of": _state_of}
    exec(compile(text, FILE, "exec"), names)
    return names["rule"]
