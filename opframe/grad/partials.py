"""Summing the partial gradients of one blob, in time and memory that are linear in what its users read."""

import math

from opframe.grad.pieces import Piece, as_piece, assemble
from opframe.graph.nodes import Blob
from opframe.schema.size import LONGEST_TEXT, Size

# Joining pieces costs a pass over the whole blob, so they wait until together they are this many times its size.
_MOST_HELD = 2
_LARGEST_PIECE = 0.5  # as a share of the blob; a larger one gains nothing by waiting
_TERM_COST = 10  # is added to the length of each symbolic count's text, which limits the number of terms too


class Partials:
    """The gradient of a blob so far: the sum of a *partial* gradient from each op that reads the blob.

    Each partial is added as it comes, so that its memory can be freed. Those of slices are held back and joined (see
    `pieces`), since T slices would otherwise give T partials of the blob's full size, nearly all zeros.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._sum: Blob | None = None
        self._hold_nothing()

    def _hold_nothing(self) -> None:
        self._held: list[tuple[Blob, Piece]] = []
        self._share = 0.0
        # Joining the pieces adds up their symbolic counts, and that sum must stay within a size's limits.
        self._counts: set[Size] = set()
        self._text = 0

    def add(self, partial: Blob, is_new: bool = False) -> None:
        """Add a partial. `is_new` says that this backward pass has just made it, so the sum may use its op's input.

        An older blob must itself be in the sum, since the user may later ask for a gradient with respect to it.
        """
        piece = as_piece(partial, self._blob.shape) if is_new else None
        if piece is None or (share := math.prod(taken.share for taken in piece.selections.values())) > _LARGEST_PIECE:
            self._add_whole(partial)
            return
        self._held.append((partial, piece))
        self._share += share
        counts = {taken.length for taken in piece.selections.values() if isinstance(taken.length, Size)} - self._counts
        self._counts |= counts
        self._text += sum(len(str(count)) + _TERM_COST for count in counts)
        if self._share >= _MOST_HELD or self._text > LONGEST_TEXT // 2:
            self._add_held()

    def total(self) -> Blob | None:
        self._add_held()
        return self._sum

    def _add_whole(self, partial: Blob) -> None:
        self._sum = partial if self._sum is None else self._sum + partial

    def _add_held(self) -> None:
        if len(self._held) == 1:
            self._add_whole(self._held[0][0])
        elif self._held:
            self._add_whole(assemble([piece for _, piece in self._held], self._blob.shape))
        self._hold_nothing()
