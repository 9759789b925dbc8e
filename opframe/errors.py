"""The exceptions of opframe. Every error that a user can cause is an `Error`."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of opframe's errors."""


class SchemaError(Error):
    """An op's declaration, or something registered for it, is at fault."""


class ShapeError(Error):
    """A call's shapes, dtypes, attributes or index values do not fit the op."""


class GraphError(Error):
    """A net was built or fed in a way that makes no sense."""


class GradientError(Error):
    """A gradient is missing, or disagrees with finite differences."""


class DeviceError(Error):
    """A device is absent, out of memory, or has no kernel for a call."""


class NonFiniteError(Error):
    """With `check_finite=True`, an op produced a NaN or an infinity."""


class FormatError(Error):
    """A model file cannot be read or written."""


def suggestion(wrong: object, known: Iterable[str]) -> str:
    """Give the end of a message about an unknown name: the closest known name, or else a short list of them."""
    names = list(known)
    by_lower_case = {name.lower(): name for name in names[:5000]}
    if close := difflib.get_close_matches(str(wrong).lower()[:100], by_lower_case, n=1):
        return f"; did you mean {by_lower_case[close[0]]!r}?"
    return f"; expected one of {', '.join(names)}" if 0 < len(names) <= 16 else ""


def missing_extra(feature: str, extra: str) -> Error:
    """Make the error for a feature whose optional dependencies are not installed."""
    commands = f'pip install ".[{extra}]" in a clone, or pip install "opframe[{extra}] @ git+URL"'
    return Error(f"{feature} needs the '{extra}' extra: run {commands}")
