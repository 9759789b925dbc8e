"""The kinds of case that find faults, and how each draws its sizes and attributes."""

import math
from random import Random
from typing import Any, NamedTuple

from opframe.battery.variants import Variant
from opframe.schema.attributes import LIST_KINDS, REQUIRED, Attribute
from opframe.schema.tensor import DTYPES

_AROUND_VECTORS = (8, 9, 9, 15, 16, 17, 17, 19, 24, 31, 32, 33, 33, 37, 48, 63, 64, 65, 65, 67, 71)
_LONG = (129, 131, 257, 259, 515, 1025, 1031)
_VALUES_DRAWN = 12


class Style(NamedTuple):
    name: str
    sizes: tuple[int, ...]  # what most axes are drawn from
    most_work: int
    special: tuple[int, ...] = ()  # what one or two axes are drawn from
    data: str = "normal"
    usual: float = 0.15  # the chance that an attribute keeps its default
    fills: bool = False  # whether sizes grow until they reach `most_work`
    special_axis: int | None = None  # which of the sizes is special, if that is not left to chance
    variant: Variant | None = None  # what decides the ranks and attributes, if they are not left to chance


SMALL = Style("small", (2, 3, 4, 5, 6, 7), 6000)
TINY = Style("tiny", (1, 2, 2, 3), 400, usual=0.4)
VECTOR = Style("vector", (1, 2, 2, 3, 4), 12000, _AROUND_VECTORS)
EQUAL = Style("equal", (2, 3, 5, 6, 9), 16000, (3, 4, 8, 17, 24))  # as in a depthwise layer, or a square image
TYPICAL = Style("typical", (7, 12, 16, 16, 24, 32, 35, 48), 150000, usual=0.9)  # a layer of a real net
MEDIUM = Style("medium", (2, 3, 5), 40000, fills=True)
LARGE = Style("large", (2, 3, 5), 600000, fills=True, usual=0.6)
# A short run takes the first few, so the order matters.
ROTATION = (
    SMALL,
    VECTOR,
    Style("empty", (1, 2, 3, 4), 2000, (0,)),
    MEDIUM,
    EQUAL._replace(data="wide"),
    Style("ones", (1, 1, 1, 2, 3), 2000),
    VECTOR._replace(data="ties"),
    LARGE,
    Style("prime", (2, 3, 5, 7, 11, 13), 12000, data="negative"),
    Style("long", (1, 1, 2, 3), 30000, _LONG),
    TYPICAL,
    VECTOR._replace(data="narrow"),
    SMALL._replace(data="ties"),
    VECTOR._replace(data="wide"),
    SMALL,
)
# These have each axis long in turn, since an op may carry something along any one of them.
PAST_A_BLOCK = Style("past a block", (1,), LARGE.most_work, (4099,), usual=1)
PAST_A_BLOCK_WITH_OPTIONS = PAST_A_BLOCK._replace(sizes=(1, 2, 2), usual=0.15)
PAST_16_BITS = PAST_A_BLOCK._replace(special=(65_539,))


def draw_sizes(style: Style, count: int, rng: Random, room: float) -> list[int]:
    """`room`, from 0 to 1, is the share of the style's work that the sizes may multiply to."""
    distinct = style.name == "small" and count <= len(style.sizes)  # so that swapped axes show
    sizes = rng.sample(style.sizes, count) if distinct else rng.choices(style.sizes, k=count)
    if count and style.special_axis is not None:
        sizes[style.special_axis % count] = style.special[0]
    elif count and style.special and style.name != "equal":
        for axis in rng.sample(range(count), min(count, rng.choice((1, 2)) if style.name == "vector" else 1)):
            sizes[axis] = rng.choice(style.special)
    if count > 1 and style.name == "typical":
        sizes[0] = rng.randint(1, 3)
    if count and style.fills:
        shares = [rng.random() + 0.2 * (axis > 0) for axis in range(count)]
        growth = max(style.most_work * room / 2 / math.prod(sizes), 1)
        sizes = [int(size * growth ** (share / sum(shares))) for size, share in zip(sizes, shares)]
    return sizes


def bounds_of(attribute: Attribute) -> tuple[float, float]:
    least = 0 if attribute.kind in ("size", "sizes") else -math.inf
    return (
        least if attribute.minimum is None else attribute.minimum,
        math.inf if attribute.maximum is None else attribute.maximum,
    )


def _draw_integer(attribute: Attribute, usual: int | None, rng: Random) -> int:
    low, high = bounds_of(attribute)
    start = math.ceil(low) if low > 1 else min(math.floor(high) - 4, 0) if high < 1 else 0
    pool = [start + step for step in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7, -1, -2, -3)]
    pool += [usual + 1, usual - 1] if usual is not None else []
    pool += [int(end) for end in (low, high) if abs(end) <= 16]
    return rng.choice([number for number in pool if low <= number <= high] or [start])


def _draw_real(attribute: Attribute, usual: float | None, rng: Random, exact: bool) -> float:
    """Draw a float that is never at a bound, since an epsilon or a rate of 0 may leave the op undefined."""
    low, high = bounds_of(attribute)
    pool = [0.25, 0.5, 1.0, 2.0] if exact else [0.1, 0.3, 0.45, 0.7, 0.9, 1.3, 1.7, 2.6]
    if -math.inf < low < 0 or high <= 0 or (usual is not None and usual <= 0):
        pool += [-number for number in pool]
    if usual and math.isfinite(usual) and not exact:
        pool += [usual * 0.7, usual * 1.6]
    if inside := [number for number in pool if low < number < high]:
        return float(rng.choice(inside))
    if math.isfinite(high - low):
        return low + (high - low) * rng.choice((0.25, 0.5, 0.75))
    return low + rng.choice(pool[:4]) if math.isfinite(low) else high - rng.choice(pool[:4])


def draw_attribute(attribute: Attribute, style: Style, rng: Random, rank: int, length: int) -> object:
    """`rank` is what an axis counts in, and `length` the number of items of a list."""
    kind = LIST_KINDS.get(attribute.kind, attribute.kind)
    default = None if attribute.default is REQUIRED else attribute.default
    if kind == "axis" and not attribute.choices:
        low, high = bounds_of(attribute)
        count = rng.choice((rank, rng.randint(min(rank, 1), rank))) if attribute.kind == "axes" else min(rank, 1)
        axes = [a - rank if (rng.random() < 0.3 or a > high) and a - rank >= low else a for a in range(rank)]
        chosen = tuple(rng.sample(axes, count))
        return chosen if attribute.kind == "axes" else chosen[0] if chosen else default

    def item(usual: Any) -> object:
        if attribute.choices:
            return rng.choice(attribute.choices)
        if kind == "bool":
            return rng.random() < 0.5
        if kind in ("str", "dtype"):
            return usual or (rng.choice(list(DTYPES)[:2]) if kind == "dtype" else "")
        if kind == "float":
            return _draw_real(attribute, usual, rng, style.data == "ties")
        return _draw_integer(attribute, usual, rng)

    if attribute.kind in LIST_KINDS:
        return tuple(item(default[i % len(default)] if default else None) for i in range(length))
    return item(default)


def attribute_of_variant(attribute: Attribute, style: Style, rank: int, length: int) -> object:
    """The default for the first variant, and another value for each of the next, for as long as there are others."""
    assert style.variant is not None
    rng = Random(f"{style.variant.seed} {attribute.name}")
    drawn = [draw_attribute(attribute, style, rng, rank, length) for _ in range(_VALUES_DRAWN)]
    is_exact = style.data == "ties" and attribute.kind in ("float", "floats")
    values = list(dict.fromkeys(drawn if attribute.default is REQUIRED or is_exact else [attribute.default, *drawn]))
    number = style.variant.number
    return values[number] if number < len(values) else style.variant.rng(attribute.name).choice(values)


def draw_window(style: Style, rank: int, rng: Random) -> dict[str, tuple[int, ...]]:
    if rng.random() < (0.5 if style.name == "equal" else style.usual):  # as most real layers have it
        side, stride = rng.choice((1, 2, 3, 3, 3, 3, 5)), rng.choice((1, 1, 1, 2))
        pad = rng.choice((0, side // 2, side // 2))
        return {"kernel": (side,) * rank, "stride": (stride,) * rank, "dilation": (1,) * rank, "pad": (pad,) * 2 * rank}
    kernel = tuple(rng.choices((1, 2, 2, 3, 3, 4)[: 6 if rank < 3 and style.name != "tiny" else 4], k=rank))
    # Now and then the padding is as wide as the kernel, so that a window holds nothing else.
    pads = [rng.randrange(k + (rng.random() < 0.1)) for k in kernel * 2]
    stride_by_axis, dilation = rng.choices((1, 1, 2, 2, 3), k=rank), rng.choices((1, 1, 1, 2, 2, 3), k=rank)
    return {"kernel": kernel, "stride": tuple(stride_by_axis), "dilation": tuple(dilation), "pad": tuple(pads)}
