"""Settings that each of our processes needs."""

import atexit
import ctypes
import gc
import io
import signal
import sys

_PR_SET_PDEATHSIG = 1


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
