"""The Python API on a stand-in for Windows, which lacks Unix's modules and calls, and opens no folder."""

import subprocess
import sys

from commands import WITH_HELPERS

SCRIPT = """
import builtins, ctypes, os, signal, sys

import torch


def ours(depth):
    return sys._getframe(depth + 1).f_globals.get("__name__", "").startswith("hyperprune")


class Windows:
    '''A module as hyperprune sees it. Other packages know how to run on Windows.'''

    def __init__(self, module, missing, **own):
        vars(self).update(own, _module=module, _missing=missing.split())

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)


def open_file(path, flags, *more):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied")
    return os.open(path, flags, *more)


def fsync(descriptor):
    os.write(descriptor, b"")  # it must be open for writing
    os.fsync(descriptor)


def load_library(name):
    raise TypeError("LoadLibrary() needs a name")


UNIX = "fork getuid getpgid setpgid setsid killpg nice uname sysconf statvfs pread preadv posix_fadvise lockf"
UNIX += " sched_getaffinity O_DIRECTORY O_NONBLOCK"
MODULES = {
    "os": Windows(os, UNIX, name="nt", open=open_file, fsync=fsync),
    "signal": Windows(signal, "SIGKILL SIGPIPE SIGHUP SIGALRM SIGUSR1 alarm setitimer pthread_sigmask"),
    "sys": Windows(sys, "", platform="win32"),
    "ctypes": Windows(ctypes, "", CDLL=load_library),
}


def importing(name, *more, own=builtins.__import__, **named):
    if ours(1) and name in ("fcntl", "resource", "pwd", "grp", "termios", "posix", "pty", "tty", "syslog"):
        raise ModuleNotFoundError(f"Windows has no {name}")
    return MODULES[name] if ours(1) and name in MODULES else own(name, *more, **named)


builtins.__import__ = importing
import hyperprune
from toys import Blobs, convnet

blobs = Blobs(32)
for name in hyperprune.__all__:
    getattr(hyperprune, name)
result = hyperprune.prune(convnet(), [(blobs.images, blobs.labels)], "macs=60%", steps=2, epochs=1)
result.save("saved")
result.export("exported")
for folder in ("saved", "exported"):
    assert hyperprune.load(folder, build=convnet)(blobs.images).equal(result.model.eval()(blobs.images))
assert hyperprune.load(sys.argv[1]).card.classes
assert sys.modules["hyperprune.files"].sys.platform == "win32"
"""


def test_prune_save_export_and_load(tmp_path, pytestconfig):
    classifier = pytestconfig.rootpath / "tests/formats/version1/classifier"
    words = [sys.executable, "-c", SCRIPT, classifier]
    done = subprocess.run(words, cwd=tmp_path, env=WITH_HELPERS, capture_output=True, text=True)
    assert done.returncode == 0 and "least squares failed" not in done.stderr, done.stderr
