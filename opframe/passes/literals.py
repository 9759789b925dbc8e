"""Scalar constants, which the fusions put into a formula in place of loading them from an array."""

import math
from collections.abc import Sequence

from opframe.graph.nodes import Blob
from opframe.graph.state import Stored
from opframe.schema.formula import Term


def without_literals(operands: list[Blob]) -> list[Blob]:
    """The operands that are left must still broadcast to the same shape."""
    kept = [blob for blob in operands if type(blob._held) is not Stored or math.prod(blob.shape) != 1]
    return kept if kept and max(blob.ndim for blob in kept) == max(blob.ndim for blob in operands) else operands


def with_literals(operands: list[Blob], kept: list[Blob], terms: Sequence[Term]) -> dict[Blob, Term]:
    """A term for every operand, from those of the ones that `without_literals` kept."""
    values = dict(zip(kept, terms))
    for blob in operands:
        if blob not in values:
            assert isinstance(blob._held, Stored)
            values[blob] = terms[0].tape.term(blob._held.on_host().flat[0], blob.dtype)
    return values
