"""The errors that opgen raises for a user's mistake or a missing tool. `assert` is for our own bugs."""

import difflib
from collections.abc import Iterable


class OpgenError(Exception):
    """The base of every error that opgen raises on purpose."""


class SpecError(OpgenError):
    """A spec cannot be traced or compiled. The message cites the spec's file and line."""


class ArgumentError(OpgenError, ValueError, TypeError):
    """A call does not fit the spec. The message names the parameter."""


class BackendError(OpgenError):
    """A back end cannot run here. The message names what to install."""


class CheckError(OpgenError):
    """A kernel failed `og.check` or the simulator's sanitizer."""


def suggest(name: str, known: Iterable[str], what: str) -> str:
    """The end of a message about an unknown name: the nearest one, then all of them."""
    names = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(name, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known {what}: {', '.join(names) or 'none'}."
