"""The functions that are launched: `run_points` for kernels whose rows have no loop, and `run_rows` for the rest."""

from collections.abc import Sequence

from opframe.loops.nodes import Node

from ...loops.stages import Statement
from ..indexing import Divisor, both
from ..language import THREADS, Scalar, barrier, batches, block, blocks, index, loop, where
from ..launch import takes_registers
from .kernels import GridKernel, TeamNest
from .scopes import LoopArguments, PointScope, ThreadState, digits, is_short
from .teams import Team


def _write(scope: PointScope, statement: Statement, value: Scalar, ok: Scalar) -> None:
    array, offset, ok = scope.locate(statement.target, ok)
    if statement.combine:
        array.combine(statement.combine, offset, value, ok)
    else:
        array.store(offset, value, ok)


@takes_registers
def run_points(
    arguments: LoopArguments,
    count: Scalar,
    divisors: Sequence[Divisor],
    bound: None,
    *,
    kernel: GridKernel,
    each: int,
    lanes: int,
    vectors: tuple[int, ...],
) -> None:
    """A thread takes `each` vectors of `lanes` points at a time. `vectors` lists the loads that move a whole vector.

    It reads them all before it writes any, so that the loads overlap, and a result may take an input's place.
    """
    thread, statements, fastest = ThreadState(kernel, arguments), kernel.nests[0].statements, kernel.outer[-1:]
    targets = {statement.target for statement in statements}
    for batch in batches(count, each):
        runs = []
        for number, exists in batch:
            point = digits(where(exists, number, 0), kernel.outer, divisors)
            run = PointScope(thread, {one: at for one, at in point.items() if one not in fastest})
            run.hoist([statement.value for statement in statements], fastest)
            scopes = [run.at({one: point[one] * lanes + lane for one in fastest}) for lane in range(lanes)]
            for position, load in enumerate(kernel.loads):
                if load not in targets:
                    _load(scopes, load, position in vectors)
            runs.append((scopes, exists))
        values = [[[scope.typed(s.value) for scope in scopes] for s in statements] for scopes, _ in runs]
        for (scopes, exists), results in zip(runs, values):
            for statement, result in zip(statements, results):
                if lanes == 1:
                    _write(scopes[0], statement, result[0], exists)
                else:
                    array, offset, ok = scopes[0].locate(statement.target, exists)
                    array.store_many(offset, result, ok)


def _load(scopes: Sequence[PointScope], load: Node, is_vector: bool) -> None:
    if is_vector:
        array, offset, ok = scopes[0].locate(load)
        values = array.load_many(offset, len(scopes), ok)
    else:
        values = [scope[load] for scope in scopes]
    for scope, value in zip(scopes, values):
        scope.known[load] = value


@takes_registers
def run_rows(
    arguments: LoopArguments, rows: Scalar, divisors: Sequence[Divisor], bound: None, team: Team, *, kernel: GridKernel
) -> None:
    """Each team takes rows in turn.

    A team past the last row must still meet the barriers, so it repeats the first row and writes no result.
    """
    thread, teams = ThreadState(kernel, arguments, team), index(THREADS) >> team.levels
    for first in loop(block() * teams, rows, blocks() * teams):
        exists = first + team.number() < rows
        row = PointScope(thread, digits(where(exists, first + team.number(), 0), kernel.outer, divisors), team=team)
        for nest in kernel.nests[:-1]:
            _fill(row, nest, team)
        _share_out(row, kernel.nests[-1], team, exists)
        if kernel.tables:  # the next row writes over them
            barrier()


def _operands(nest: TeamNest) -> list[Node]:
    return [part for statement in nest.statements for part in (statement.value, *statement.target.args)]


def _fill(row: PointScope, nest: TeamNest, team: Team) -> None:
    """Run a nest that fills tables, and wait until the whole team can read them."""
    if nest.along is None:
        _share_out(row, nest, team)
        barrier()
        return
    row.hoist(_operands(nest), [nest.along, *nest.indices])
    length = row.thread.size(nest.along.extent)
    for moment in loop(0, length):
        _share_out(row.at({nest.along: length - 1 - moment if nest.reverse else moment}, team), nest, team)
        barrier()


def _share_out(scope: PointScope, nest: TeamNest, team: Team, ok: Scalar = True) -> None:
    """Run this thread's share of the points of a nest."""
    scope.hoist(_operands(nest), nest.indices)
    unrolls = bool(nest.indices) and len(nest.statements) == 1 and is_short(nest.statements[0].value, nest.indices)
    count, stride = scope.thread.count(nest.indices), index(1) << team.levels
    for batch in scope.batches(nest.indices, team.rank(), count, stride, unrolls):
        values = [[point.typed(statement.value) for statement in nest.statements] for point, _ in batch]
        for (point, exists), results in zip(batch, values):
            for statement, value in zip(nest.statements, results):
                _write(point, statement, value, both(ok, exists))
