"""What each of our processes needs: its settings, and an end without a traceback."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hyperprune.errors import HyperpruneError, InputError

_PR_SET_PDEATHSIG = 1
CLEAR_LINE = "\r\x1b[K"  # on a terminal


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by `kill -9`. Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def collect_less() -> None:
    """Spare the garbage collector its walks over torch's objects, as they are imported and at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def print_any_text() -> None:
    """On a terminal that cannot show a character, print its code rather than fail."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def plain_errors() -> Iterator[None]:
    print_any_text()
    try:
        yield
    except HyperpruneError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except BrokenPipeError:  # as under `| head`; Python would otherwise flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
