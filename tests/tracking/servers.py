"""Servers of our own on this machine: MLflow, PostgreSQL, and a slow link in front of either."""

import os
import queue
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from tracking.fixtures import eventually, free_port


@contextmanager
def serving(folder, port, store="sqlite:///server.db"):
    """`mlflow server`, which keeps the artifacts in `folder` and is their proxy."""

    def healthy():
        assert server.poll() is None
        try:
            return urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_TRACKING")}
    variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    server = subprocess.Popen(
        [*command, "--backend-store-uri", store], cwd=folder, env=variables, process_group=0
    )
    try:
        eventually(healthy)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def postgresql():
    """Yields the URI of an empty database."""
    pytest.importorskip("psycopg2", reason="PostgreSQL's driver, psycopg2, is not installed")
    places = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(places))):
        pytest.skip("PostgreSQL is not installed: Debian's package is postgresql")
    programs, port = Path(initdb).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as home:
        options = {"cwd": home, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            shutil.chown(home, "nobody")
            options["user"] = "nobody"
        subprocess.run(
            [initdb, "-D", "data", "-U", "ada", "-A", "trust", "-E", "UTF8", "--no-sync"],
            check=True,
            **options,
        )
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(
            [programs / "postgres", "-D", "data", "-F", "-k", "", *address], **options
        ) as server:
            try:
                eventually(
                    lambda: subprocess.run([programs / "pg_isready", *address], **options).returncode == 0
                )
                yield f"postgresql://ada@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)


class SlowLink(socketserver.ThreadingTCPServer):
    """Takes a request at once, as a proxy that buffers does, and passes it on at `rate` bytes a second."""

    daemon_threads = True

    def __init__(self, port, rate):
        super().__init__(("127.0.0.1", 0), None)
        self.address, self.sent = f"http://127.0.0.1:{self.server_address[1]}", 0
        self._port, self._rate = port, rate
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        def copy(source, send):
            with suppress(OSError):
                while chunk := source.recv(2**20):
                    send(chunk)
            waiting.put(None)

        waiting = queue.SimpleQueue()
        with socket.create_connection(("127.0.0.1", self._port)) as server, suppress(OSError):
            for ends in ((client, waiting.put), (server, client.sendall)):
                threading.Thread(target=copy, args=ends, daemon=True).start()
            while chunk := waiting.get():
                time.sleep(len(chunk) / self._rate)
                server.sendall(chunk)
                self.sent += len(chunk)
            server.shutdown(socket.SHUT_RDWR)
