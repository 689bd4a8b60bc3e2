"""The errors that a user is meant to read. They are printed without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HyperpruneError(Exception):
    """A failure whose message gives the place, the cause and the fix."""


class InputError(HyperpruneError, ValueError):
    """A setting, file or argument that cannot be used. Commands exit with status 2."""


class Diverged(HyperpruneError):
    """Training gave NaN or infinite values."""


class Interrupted(HyperpruneError):
    """A signal stopped the work, after its state was saved."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or lists them."""
    names = sorted(choices)
    if close := get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def some(items: Iterable[str], most: int = 10) -> str:
    """An indented list of the first few `items`, and a count of the rest."""
    lines = [f"  {item}" for item in items]
    if len(lines) > most:
        lines[most:] = [f"  ... and {len(lines) - most} more"]
    return "\n".join(lines)


def gist(error: BaseException) -> str:
    """Another library's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
