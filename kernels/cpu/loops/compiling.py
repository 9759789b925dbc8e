"""A kernel as a task of the thread pool: the function that walks its blocks, and the words that it takes.

No symbolic size and no ordinary float is compiled in, so one function serves every call with the same structure.
"""

from collections.abc import Callable, Mapping, Sequence

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from opframe.loops import nodes, places
from opframe.loops.loop import spelling
from opframe.loops.nodes import Node
from opframe.schema.size import Dim, Size, constant_term

from ...loops.costs import strides_of
from ...loops.loads import ArrayAccess, loads_in
from ...loops.stages import role_of
from ...rules.numbers import lifted_numbers
from ...rules.values import IrValue
from ..native import cache, frontend
from ..native.simd import I8, I64
from ..native.tasks import ARRAY_DATA, TUPLE_ITEMS, Task
from . import transposing
from .blocks import LoopBlocking, LoopKernel
from .code import Code
from .memory import Memory
from .nests import Nest
from .writing import Frame, NestWriter

WORDS = I64.as_pointer()
_BUFFER_WORDS = 3  # a slot, an offset, and how far apart the threads' scratch lies


def arguments_of(roots: Sequence[Node], indices: Sequence[Node]) -> list[Node]:
    """The sizes and numbers that code for these nodes needs at run time."""
    steps = nodes.walk([*indices, *roots])
    dims: list[Dim] = [step.extent for step in steps if step.op == "Index"]
    for access in (step.attr for step in steps if step.op == "Load"):
        dims += [*access.strides, access.offset - constant_term(access.offset)]
    for form in (places.linear(step.args[0]) for step in steps if step.op == "Inside"):
        dims += [*form.terms.values(), form.offset]
    sizes = [
        *(nodes.size(dim) for dim in dims if isinstance(dim, Size)),
        *(step for step in steps if step.op == "Size"),
    ]
    return list(dict.fromkeys([*sizes, *lifted_numbers(steps)]))


def bits_of(constant: Node) -> int:
    return int.from_bytes(constant.attr, "little")


def word_of(argument: Node, size_of: Callable[[Dim], Dim]) -> Dim:
    return size_of(argument.attr) if argument.op == "Size" else bits_of(argument)


def load_argument(code: Code, words: ir.Value, argument: Node) -> IrValue:
    return code.load(code.builder.bitcast(words, I8.as_pointer()), 0, argument.dtype, 1).as_finite()


class KernelTask(Task):
    """A kernel as a task. Its arguments are a buffer for each of `arrays`, and then what `words` gives."""

    def __init__(self, kernel: LoopKernel, streamed: frozenset[Node], terms: int) -> None:
        self.kernel, self.streamed, self.terms, self._address = kernel, streamed, terms, 0
        self.roots = [root for nest in kernel.nests for root in nest.roots]
        looped = [index for nest in kernel.nests for index in (*nest.loops, *nest.folded)]
        self.indices = [step for step in nodes.walk([*kernel.indices, *looped, *self.roots]) if step.op == "Index"]
        self.arrays = list(dict.fromkeys(access.attr.array for access in loads_in(self.roots)))
        self.arguments = arguments_of(self.roots, self.indices)
        self.widths = sorted({nest.statements[0].value.dtype.itemsize for nest in kernel.nests if nest.is_transpose})

    def words(
        self,
        blocking: LoopBlocking,
        counts: Mapping[Node, Dim],
        size_of: Callable[[Dim], Dim],
        part_bytes: Mapping[Node, Dim],
    ) -> list[Dim]:
        kernel = self.kernel
        return [
            *(word_of(argument, size_of) for argument in self.arguments),
            *(word for index in kernel.indices for word in (blocking.blocks[index], counts[index])),
            blocking.parts,
            *(part_bytes[array] for array in kernel.accumulated),
            *map(transposing.routine_address, self.widths),
        ]

    def address(self, kinds: tuple[object, ...]) -> int:
        if not self._address:
            key = self._spelling() + frontend.source_digest(__name__)
            self._address = cache.entry_point("loop", key, lambda: self.module(()))
        return self._address

    def _spelling(self) -> str:
        """The key of the machine code: all that the code depends on, with arguments written by their position."""
        kernel = self.kernel
        arguments = {argument: f"word {position}" for position, argument in enumerate(self.arguments)}
        numbers: dict[Node | None, int] = {index: position for position, index in enumerate(self.indices)}

        def of_size(dim: Dim) -> object:
            return arguments[nodes.size(dim)] if isinstance(dim, Size) else dim

        def spell(step: Node) -> object:
            if isinstance(access := step.attr, ArrayAccess):
                shift, array = constant_term(access.offset), self.arrays.index(access.array)
                return array, [*map(of_size, access.strides)], of_size(access.offset - shift), shift, access.has_slack
            if step.op == "Inside":  # the writer may take its place apart
                form = places.linear(step.args[0])
                return [*map(of_size, (*form.terms.values(), form.offset))]
            return arguments.get(step, step.attr)

        def of_nest(nest: Nest) -> object:
            indices = [
                [numbers.get(index) for index in part]
                for part in (nest.loops, nest.folded, (nest.vector, nest.tiled, nest.backwards))
            ]
            return indices, nest.lanes, nest.width, nest.tile, nest.is_transpose, [s.combine for s in nest.statements]

        kinds = [
            (role_of(array) == "table", array in kernel.accumulated, array in self.streamed) for array in self.arrays
        ]
        shared = [index in kernel.shared for index in kernel.indices]
        return (
            f"{spelling([*self.indices, *self.roots], spell)}{[*map(of_nest, kernel.nests)]}{kinds}{shared}{self.terms}"
        )

    def module(self, kinds: tuple[object, ...]) -> llvm.ModuleRef:
        return _KernelWriter(self).write()


class _KernelWriter:
    def __init__(self, task: KernelTask) -> None:
        self.task, self.kernel, self.code = task, task.kernel, Code((WORDS, WORDS, I64, I64, I64))
        self.words = self.code.arguments[0]
        self.first_argument = 1 + _BUFFER_WORDS * len(task.arrays)
        self.first_block = self.first_argument + len(task.arguments)
        self.parts_at = self.first_block + 2 * len(self.kernel.indices)
        self.positions = {argument: self.first_argument + k for k, argument in enumerate(task.arguments)}
        self.ranges: dict[Node, tuple[IrValue, IrValue]] = {}
        self.part = self.code.integer(0)

    def word(self, position: int) -> IrValue:
        return self.code.word(self.words, position)

    def argument(self, step: Node) -> IrValue | None:
        if step not in self.positions:
            return None
        return load_argument(self.code, self.code.at(self.words, self.positions[step]), step)

    def size(self, dim: Dim) -> IrValue:
        return self.word(self.positions[nodes.size(dim)]) if isinstance(dim, Size) else self.code.integer(dim)

    def pointer(self, array: Node) -> ir.Value:
        code, builder, first = self.code, self.code.builder, 1 + _BUFFER_WORDS * self.task.arrays.index(array)
        _, launched, _, _, thread = code.arguments
        held = code.word(launched, self.word(first) + TUPLE_ITEMS)
        address = code.word(builder.inttoptr(held.ir, WORDS), ARRAY_DATA) + self.word(first + 1)
        if array in self.kernel.accumulated:
            address += self.part * self.word(self.parts_at + 1 + [*self.kernel.accumulated].index(array))
        if role_of(array) == "table":  # its first element is that of the block's first point
            address += self.word(first + 2) * thread
            accesses = [access for access in loads_in(self.task.roots) if access.attr.array is array]
            for index, stride in strides_of(accesses[0]).terms.items():
                if index in self.ranges:
                    address -= self.ranges[index][0] * self.size(stride) * array.dtype.itemsize
        return builder.inttoptr(address.ir, I8.as_pointer())

    def _enter_block(self, number: IrValue, indices: Sequence[Node]) -> None:
        for index in reversed(indices):
            at = self.first_block + 2 * self.kernel.indices.index(index)
            block, count = self.word(at), self.word(at + 1)
            rest = number.like(0) if index is indices[0] else (number.bits() / count.bits()).view(np.int64)
            start, number = (number - rest * count) * block, rest
            self.ranges[index] = start, (start + block).at_most(self.size(index.extent))

    def write(self) -> llvm.ModuleRef:
        code, kernel = self.code, self.kernel
        shared = [index for index in kernel.indices if index in kernel.shared]
        frame = Frame(
            code,
            Memory(code),
            self.argument,
            self.pointer,
            self.ranges,
            self.task.streamed.__contains__,
            self.task.terms,
        )
        _, _, begin, end, _ = code.arguments
        with code.loop(begin, end) as item:
            if not shared:
                self._enter_block(item, kernel.indices)
                self._write_nests(frame)
            else:
                parts = self.word(self.parts_at)
                self.part = item - item / parts * parts
                self._enter_block(item / parts, [index for index in kernel.indices if index not in shared])
                blocks = code.integer(1)
                for index in shared:
                    blocks *= self.word(self.first_block + 2 * kernel.indices.index(index) + 1)
                with code.loop(blocks * self.part / parts, blocks * (self.part + 1) / parts) as number:
                    self._enter_block(number, shared)
                    self._write_nests(frame)
        if self.task.streamed:
            code.builder.fence("seq_cst")
        return code.finish()

    def _write_nests(self, frame: Frame) -> None:
        for nest in self.kernel.nests:
            writer = NestWriter(frame, nest)
            if nest.is_transpose:
                self._write_transpose(writer, nest)
            else:
                writer.write()

    def _write_transpose(self, writer: NestWriter, nest: Nest) -> None:
        (target, source, _), builder = nest.statements[0], self.code.builder
        *outer, down, across = nest.loops
        at = self.parts_at + 1 + len(self.kernel.accumulated) + self.task.widths.index(source.dtype.itemsize)
        (top, bottom), (left, right) = (writer.range_of(index, True) for index in (down, across))
        for _ in writer.loops(outer):
            # These two loops run once, and give the place of the plane's first element.
            with writer.levels.loop(down, top, top + 1), writer.levels.loop(across, left, left + 1):
                pointers = [writer.places(access)[0].pointer for access in (source, target)]
                strides = [
                    writer.size(strides_of(access).terms[index]) for access, index in ((source, down), (target, across))
                ]
                routine = builder.inttoptr(self.word(at).ir, transposing.ROUTINE.as_pointer())
                builder.call(routine, [*pointers, *(value.ir for value in (bottom - top, right - left, *strides))])
