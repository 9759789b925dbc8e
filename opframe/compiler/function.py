"""A net as a function of its sizes, and the one cache of plans.

    net --passes, lowering--> variant --schedule--> template --sizes--> plan

The passes run on symbolic sizes, so their result, a *variant*, serves every shape at which their premises hold. A new
shape then costs in proportion to the net's distinct kernels, and not to its steps.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opframe.compiler.segments import Segmented, SegmentedPlan
from opframe.errors import ShapeError
from opframe.graph.net import Net
from opframe.graph.nodes import Op
from opframe.graph.queries import is_dynamic
from opframe.graph.rewriting import Copier, pruned
from opframe.passes.decomposition import NeedsSegments, decompose_compositions
from opframe.passes.lowering import Lowering
from opframe.passes.operand_rounding import round_operands
from opframe.passes.pipeline import optimize
from opframe.passes.premises import NeedsSizes, Premises
from opframe.passes.redefinition import with_current_definitions
from opframe.runtime.caching import PlanCache
from opframe.runtime.devices import Device, needing_memory, refuse_impossible
from opframe.runtime.memory import Arenas
from opframe.runtime.plan import Plan, Template
from opframe.runtime.registry import Kernel
from opframe.runtime.schedule import Lowered, Sizes, packings_of
from opframe.runtime.selection import Planned, Replanner
from opframe.runtime.threads import get_num_threads
from opframe.runtime.weights import WeightCache
from opframe.schema.inference import infer
from opframe.schema.size import Dim, Memo, Size, maximum, names_in, substitute, symbol
from opframe.schema.tensor import ArrayType, TensorType

MOST_PLANS, MOST_VARIANTS, MOST_TEMPLATES = 64, 16, 32


class Options(NamedTuple):
    device: Device
    optimize: bool = True
    check_finite: bool = False
    strides: Mapping[str, tuple[int, ...]] = {}  # of the inputs that are not contiguous, by name
    kernels: Sequence[Kernel] | None = None  # if given, no other kernels are asked; the battery tests each so
    bfloat16: bool = False  # whether the operands of products are rounded to bfloat16


class _Variant(NamedTuple):
    """The net after the passes, for all sizes at which its premises hold."""

    lowered: Lowered | Segmented
    premises: Premises
    kernels: list[Planned]  # at the sizes that it was made for
    planners: list[Replanner]
    templates: PlanCache[Template]


class Function:
    """Gives a net's plan at any sizes. The functions of one compiled net share `arenas` and `weights`."""

    def __init__(self, net: Net, options: Options, arenas: Arenas, weights: WeightCache | None = None) -> None:
        net = with_current_definitions(net)
        self.net, self.options, self._arenas, self._weights = net, options, arenas, weights or WeightCache()
        self.plans: PlanCache[Plan | SegmentedPlan] = PlanCache(MOST_PLANS)
        self._variants: PlanCache[_Variant] = PlanCache(MOST_VARIANTS)
        # These sizes are bound to numbers before the passes. One that a Reshape drops can have only one value anyway.
        views = [op for op in net._ops if op._schema.view and op._typed.names]
        self._fixed = {name for op in views for name in op._typed.names.difference(names_in(op.outputs[0].shape))}
        # These ops are inferred again at each shape, since symbolic sizes did not prove that they take it.
        doubtful = [op for op in net._ops if op._typed.names and (op._typed.is_open or not op._schema.is_built_in)]
        self._is_dynamic = any(map(is_dynamic, net._ops))
        doubtful = [] if self._is_dynamic else doubtful  # each segment checks its own
        self._doubtful = list({(op._schema, op._typed.inputs, repr(op.attrs)): op for op in doubtful}.values())

    def plan(self, sizes: Sizes) -> Plan | SegmentedPlan:
        """`sizes` gives a value to every name in the net. Raises `ShapeError` if some op does not take them."""
        key = tuple(sizes.items())
        if (plan := self.plans.get(key)) is not None and not plan.is_current():
            self.plans.pop(key, None)
        return self.plans.get_or_build(key, lambda: self._plan(sizes))

    def _plan(self, sizes: Sizes) -> Plan | SegmentedPlan:
        self._check(known := Memo(sizes))
        for variant in reversed(list(self._variants.values())):
            if variant.premises.hold(known):
                kernels = [planner.at(known) for planner in variant.planners]
                if None not in kernels:
                    return self._instance(variant, kernels, known)  # type: ignore[arg-type]
        with needing_memory(lambda: f"to plan {self.net.name!r}"):  # compositions and passes make tables too
            variant = self._variants.get_or_build(object(), lambda: self._variant(sizes))
        return self._instance(variant, variant.kernels, sizes)

    def _check(self, sizes: Sizes) -> None:
        """Raises the `ShapeError` of the first op that does not take these sizes."""
        for op in self._doubtful:
            try:
                is_as_promised = _is_as_inferred(op, sizes)
            except ShapeError:
                self._bound(sizes)  # which names the first op at fault, with its inputs and its line
                raise
            if not is_as_promised:  # a plugin's shape rule may treat a symbolic size otherwise than a number
                self._fixed.update(op._typed.names)
                self._variants.clear()

    def _bound(self, sizes: Mapping[str, Dim]) -> Net:
        """The net with these sizes put in, and every op inferred again."""
        if not sizes:
            return self.net
        copier = Copier(self.net, sizes)
        for op in self.net._ops:
            copier.copy(op)
        return copier.finish()

    def _variant(self, sizes: Sizes) -> _Variant:
        """Runs the passes and lowering, with as many sizes left symbolic as can be.

        Whenever a step needs some size as a number, that name is added to `fixed` and all starts again. A size of 0 or
        1 always must be a number, since it changes what broadcasting does. But `min(total, 1)` is 1 for every large
        `total`, and fixing `total` would need a variant for each token of a decoder. So such a name is first added to
        `large` and replaced by `max(total, 2)`, which lets the size simplify to 1.
        """
        device, optimizes, _, strides, only, bfloat16 = self.options
        if self._is_dynamic:
            return self._segmented(pruned(self.net), Premises(sizes))
        fixed = {*self._fixed, *(name for name, size in sizes.items() if size < 2)}
        large: set[str] = set()
        while True:
            known = {name: maximum(symbol(name), 2) for name in large} | {n: sizes[n] for n in sizes if n in fixed}
            net, premises = pruned(self._bound(known)), Premises(sizes)
            premises.require_large(map(symbol, large - fixed))
            shapes = {blob.shape for blob in net._blobs.values()}
            dims = {dim for shape in shapes for dim in shape if isinstance(dim, Size)} if sizes else ()
            try:
                small = [dim for dim in dims if premises.class_of(dim) < 2]
            except ShapeError:
                self._bound(sizes)
                raise
            if small:
                names = set(names_in(tuple(small)))
                (fixed if names <= large else large).update(names)
                continue
            made = {blob.type for op in net._ops for blob in op.outputs}
            refuse_impossible(
                device.name, (ArrayType(substitute(tensor.shape, sizes), tensor.dtype) for tensor in made)
            )
            try:
                if optimizes:
                    net = optimize(net, device.name, premises, bfloat16)
                elif bfloat16:
                    net = round_operands(decompose_compositions(net, device.name), device.name)
                # The number of threads is read once, since all launches must size their scratch for the same number.
                lowered, kernels = Lowering(device.name, get_num_threads(), sizes, optimizes, strides, only).lower(net)
                for blob in lowered.net._blobs.values() if sizes else ():
                    premises.require_large(blob.shape)
            except NeedsSizes as need:
                self._fixed.update(need.names if need.is_lasting else ())
                fixed.update(need.names)
                continue
            except ShapeError:  # a symbolic size may have grown past its limits, where a number does not
                if fixed.issuperset(sizes):
                    raise
                fixed.update(sizes)
                continue
            except NeedsSegments as split:
                if optimizes:  # each segment goes through the passes, which take a net as it was written
                    optimizes = False
                    continue
                premises.fix(fixed)
                return self._segmented(split.net, premises)
            premises.fix(fixed)
            planners = [Replanner(*pair, sizes) for pair in zip(lowered.requests, kernels)]
            return _Variant(lowered, premises, kernels, planners, PlanCache(MOST_TEMPLATES))

    def _segmented(self, net: Net, premises: Premises) -> _Variant:
        def planner(part: Net, strides: Mapping[str, tuple[int, ...]]) -> Callable[[Sizes], Plan | SegmentedPlan]:
            return Function(part, self.options._replace(strides=strides), self._arenas, self._weights).plan

        segmented = Segmented(net, self.options.device, self.options.strides, planner)
        return _Variant(segmented, premises, [], [], PlanCache(MOST_TEMPLATES))

    def _instance(self, variant: _Variant, kernels: list[Planned], sizes: Sizes) -> Plan | SegmentedPlan:
        device, check_finite, lowered = self.options.device, self.options.check_finite, variant.lowered
        if isinstance(lowered, Segmented):
            return SegmentedPlan(lowered, sizes)
        template = variant.templates.get_or_build(
            packings_of(kernels), lambda: Template(lowered, kernels, sizes, device, self._weights, check_finite)
        )
        plan = Plan(template, kernels, sizes, self._arenas, variant.premises.params_hold)
        # A second shape shows that the sizes do change, so from here on none should have to wait.
        device.finish_compiling(spares=kernels is not variant.kernels)
        return plan


def _is_as_inferred(op: Op, sizes: Sizes) -> bool:
    bound: Any = op._typed.bound(sizes)
    inferred = infer(op._schema, [tensor and TensorType(*tensor) for tensor in bound.inputs], bound.attrs)
    return [(tensor.shape, tensor.dtype) for tensor in inferred.outputs] == list(bound.outputs)
