"""ONNX files: one file, a free batch dimension, and checked against PyTorch."""

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError, gist
from hyperprune.structure.copying import duplicate

INPUT, OUTPUT = "input", "logits"
TOLERANCE = 1e-3  # of the logits' scale; the runtime folds norms and orders its sums differently


def session(onnx: bytes, threads: int = 1, profile: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    # Otherwise an idle session's threads spin, and slow down the one that is timed beside it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])


def to_onnx(model: nn.Module, example: Tensor, checked: bool = True) -> bytes:
    """Export with the quick tracing exporter, or with `torch.export` where that fails its check."""
    model, example = duplicate(model).cpu().eval(), example.cpu().contiguous()
    pair = example[:1].repeat_interleave(2, 0)
    failures = []
    for exporter in (_by_tracing, _by_export):
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                onnx = exporter(model, pair)
            if checked:
                _check(onnx, model, [example[:1], torch.cat([example[:2], 1 - example[:1]])])
        except Exception as error:
            failures.append(gist(error))
        else:
            return onnx
    raise HyperpruneError(f"the model cannot be exported to ONNX ({'; '.join(failures)}).")


def _by_tracing(model: nn.Module, example: Tensor) -> bytes:
    file: Any = io.BytesIO()
    axes = {INPUT: {0: "batch"}, OUTPUT: {0: "batch"}}
    torch.onnx.export(
        model, (example,), file, input_names=[INPUT], output_names=[OUTPUT], dynamic_axes=axes, dynamo=False
    )
    return file.getvalue()


def _by_export(model: nn.Module, example: Tensor) -> bytes:
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(
        model, (example,), input_names=[INPUT], output_names=[OUTPUT], dynamic_shapes=shapes, verbose=False
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # they hold local source paths
    return proto.SerializeToString()


@torch.no_grad()
def _check(onnx: bytes, model: nn.Module, batches: list[Tensor]) -> None:
    runtime = session(onnx)
    for batch in batches:
        expected, found = model(batch), torch.from_numpy(runtime.run(None, {INPUT: batch.numpy()})[0])
        scale = max(1.0, expected.abs().max().item())
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE * scale)
