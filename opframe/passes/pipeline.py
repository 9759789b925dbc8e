"""The order of the passes. Dead ops go with every rewrite, and the runtime folds what depends only on params."""

import functools
from collections.abc import Callable

from opframe.graph.net import Net
from opframe.graph.rewriting import pruned
from opframe.passes.access_absorption import absorb_accesses
from opframe.passes.affine_folding import fold_affine
from opframe.passes.attention_recognition import recognise_attention
from opframe.passes.clamp_fusion import fuse_clamps
from opframe.passes.constant_products import products_to_layers
from opframe.passes.conversions import decompose_conversions
from opframe.passes.duplicates import merge_duplicates
from opframe.passes.epilogue_fusion import fuse_epilogues
from opframe.passes.integer_layers import use_integer_layers
from opframe.passes.layer_merging import merge_layers
from opframe.passes.loop_fusion import fuse_loops
from opframe.passes.loop_merging import merge_loops
from opframe.passes.lowering import decompose_compositions, widen_halves
from opframe.passes.operand_rounding import round_operands
from opframe.passes.premises import Premises
from opframe.passes.row_fusion import fuse_rows
from opframe.passes.shuffle_absorption import absorb_shuffles
from opframe.passes.shuffle_recognition import recognise_shuffles
from opframe.passes.storage_order import choose_order
from opframe.passes.transposes import merge_transposes


def optimize(net: Net, device: str, premises: Premises, rounds: bool = False) -> Net:
    """`premises` gains what the rewrites assume about params and sizes. `rounds` is for the precision bfloat16."""
    passes: list[Callable[[Net, str], Net]] = [
        widen_halves,
        merge_duplicates,
        functools.partial(use_integer_layers, premises=premises),
        decompose_conversions,
        recognise_shuffles,
        choose_order,  # compositions that take `order` are decomposed in the chosen one...
        decompose_compositions,
        merge_transposes,
        choose_order,  # ...and what the others are made of follows
        merge_transposes,
        merge_duplicates,
        recognise_attention,
        merge_transposes,
        products_to_layers,
        functools.partial(fold_affine, premises=premises),
        absorb_shuffles,
        fuse_clamps,
        merge_layers,
        *([round_operands] if rounds else []),
        absorb_accesses,
        functools.partial(fuse_loops, premises=premises),
        fuse_epilogues,
        functools.partial(fuse_rows, premises=premises),
        merge_loops,
    ]
    for rewrite in passes:
        net = pruned(rewrite(net, device))
    return net
