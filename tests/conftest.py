"""Two workers share the tests, so no thread may spin while it waits. Child processes inherit this."""

import os

import hyperprune  # noqa: F401 (it turns telemetry off, before any test imports ONNX Runtime)

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
