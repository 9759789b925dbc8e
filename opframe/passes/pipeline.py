"""The order of the passes. None folds constants: the runtime computes once whatever depends only on params."""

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
from opframe.passes.decomposition import decompose_compositions, widen_halves
from opframe.passes.duplicates import merge_duplicates
from opframe.passes.epilogue_fusion import fuse_epilogues
from opframe.passes.integer_layers import use_integer_layers
from opframe.passes.layer_merging import merge_layers
from opframe.passes.loop_fusion import fuse_loops
from opframe.passes.loop_merging import merge_loops
from opframe.passes.operand_rounding import round_operands
from opframe.passes.premises import Premises
from opframe.passes.row_fusion import fuse_rows
from opframe.passes.shuffle_absorption import absorb_shuffles
from opframe.passes.shuffle_recognition import recognise_shuffles
from opframe.passes.storage_order import choose_order
from opframe.passes.transposes import merge_transposes


def optimize(net: Net, device: str, premises: Premises, bfloat16: bool = False) -> Net:
    """Runs all passes, and adds to `premises` what they assume about params and sizes."""
    passes: list[Callable[[Net, str], Net]] = [
        widen_halves,
        merge_duplicates,
        functools.partial(use_integer_layers, premises=premises),
        decompose_conversions,
        recognise_shuffles,
        choose_order,  # first, so that a composition which takes `order` is decomposed in the chosen one
        decompose_compositions,
        merge_transposes,
        choose_order,  # again, for the ops that the other compositions have become
        merge_transposes,
        merge_duplicates,
        recognise_attention,
        merge_transposes,
        products_to_layers,
        functools.partial(fold_affine, premises=premises),
        absorb_shuffles,
        fuse_clamps,
        merge_layers,
        *([round_operands] if bfloat16 else []),
        absorb_accesses,
        functools.partial(fuse_loops, premises=premises),
        fuse_epilogues,
        functools.partial(fuse_rows, premises=premises),
        merge_loops,
    ]
    for rewrite in passes:
        net = pruned(rewrite(net, device))
    return net
