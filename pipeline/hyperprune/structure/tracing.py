"""The ways in: `trace` finds a model's channel space, and `count_cost` just counts."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.errors import InputError, gist, suggest
from hyperprune.structure.copying import duplicate, fold
from hyperprune.structure.cost import Cost
from hyperprune.structure.macs import dense_macs
from hyperprune.structure.proof import Prover
from hyperprune.structure.recording import DependsOnData, tensors_in
from hyperprune.structure.space import ChannelSpace, Origin
from hyperprune.structure.trial import Pass, run


def trace(
    model: nn.Module, example_input: Tensor | Sequence[Any], exclude: Iterable[str] = ()
) -> ChannelSpace:
    """Find the channels of `model` that can be removed. The model is left as it was.

    `example_input` is a batch, or a tuple of the arguments of `forward`. `exclude` holds glob patterns of
    modules whose output channels stay whole.
    """
    inputs = _arguments(model, example_input)
    if any(isinstance(m, torch.jit.ScriptModule) or hasattr(m, "_orig_mod") for m in model.modules()):
        raise InputError("The model cannot be traced: it is scripted or compiled. Pass the plain model.")
    excluded = _excluded(model, [exclude] if isinstance(exclude, str) else list(exclude))
    with torch.inference_mode(False):
        own = _copy(model, share_weights=False)
        folded = tuple(path for path, module in list(own.named_modules()) if fold(module))
        evaluation = _evaluation_pass(own, inputs, strict=True)
        proven = Prover(own, [evaluation, *_training_pass(own, inputs, evaluation)], excluded).prove()
        origin = Origin(folded, sum(p.numel() for p in model.parameters()), _batch(evaluation.inputs))
        return ChannelSpace(own, origin, proven.flow, proven.layout)


def count_cost(model: nn.Module, example_input: Tensor | Sequence[Any]) -> Cost[int]:
    """The MACs of one example in eval mode, and the parameters, of any model that runs."""
    inputs = _arguments(model, example_input)
    evaluation = _evaluation_pass(_copy(model, share_weights=True), inputs, strict=False)
    macs = sum(map(dense_macs, evaluation.graph.nodes))
    return Cost(round(macs / _batch(evaluation.inputs)), sum(p.numel() for p in model.parameters()))


def _arguments(model: nn.Module, example: Tensor | Sequence[Any]) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected an nn.Module, not {type(model).__name__}. Build the model first.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("The model has lazy layers without weights. Run it on one batch first.")
    inputs = list(example) if isinstance(example, list | tuple) else [example]
    tensors = list(tensors_in(inputs))
    if not tensors or not tensors[0].numel():
        raise InputError("The example input holds no data. Pass a batch as a tensor, or a tuple of tensors.")
    return inputs


def _copy(model: nn.Module, share_weights: bool) -> nn.Module:
    try:
        return duplicate(model, share_weights)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({gist(error)}). Remove the attribute that copy.deepcopy refuses."
        ) from error


def _excluded(model: nn.Module, patterns: list[str]) -> set[str]:
    """The paths of the modules that match or say `stays_whole`, and of everything inside them."""
    aliases = dict(model.named_modules(remove_duplicate=False))
    inside = {child for m in model.modules() if getattr(m, "stays_whole", False) for child in m.modules()}
    for pattern in patterns:
        matches = [module for path, module in aliases.items() if fnmatchcase(path, str(pattern))]
        if not matches:
            hint = suggest(str(pattern), filter(None, aliases))
            raise InputError(f"exclude: {pattern!r} matches no module. {hint}")
        inside.update(child for module in matches for child in module.modules())
    return {path for path, module in aliases.items() if module in inside}


def _batch(inputs: Sequence[Any]) -> int:
    first = next(tensors_in(inputs))
    return len(first) if first.ndim else 1


def _resized(inputs: Sequence[Any], size: int) -> list[Any]:
    """The inputs with `size` examples. A tensor counts as batched if it is as long as the first."""
    batch = _batch(inputs)

    def resize(item: Any) -> Any:
        if isinstance(item, Tensor) and item.shape[:1] == (batch,):
            return item.detach()[[i % batch for i in range(size)]]
        if type(item) in (list, tuple):
            return type(item)(map(resize, item))
        return {key: resize(value) for key, value in item.items()} if type(item) is dict else item

    return [resize(item) for item in inputs]


def _first_that_runs(
    model: nn.Module, inputs: Sequence[Any], size: int, training: bool, strict: bool
) -> Pass:
    for attempt in (_resized(inputs, size), inputs):
        graph = run(model, attempt, training, strict)
        if isinstance(graph.error, DependsOnData):
            raise InputError(
                f"The model cannot be traced: {graph.error}. Use tensor operations such as torch.where, "
                "or prune a part of the model that ends before it."
            )
        if graph.error is None:
            break
    return Pass(attempt, training, graph)


def _evaluation_pass(model: nn.Module, inputs: Sequence[Any], strict: bool) -> Pass:
    """On one example, which is what costs are counted for."""
    found = _first_that_runs(model, inputs, 1, False, strict)
    if found.graph.error is not None:
        shapes = ", ".join("×".join(map(str, tensor.shape)) for tensor in tensors_in(inputs))
        raise InputError(
            f"The model fails on the example input of shape {shapes} ({gist(found.graph.error)}). "
            "Pass a batch that the model accepts, on its device."
        ) from found.graph.error
    if strict and not found.graph.outputs:
        raise InputError(
            "The model cannot be traced: it returns no tensor. Return one, or a tuple or dict of them."
        )
    return found


def _training_pass(model: nn.Module, inputs: Sequence[Any], evaluation: Pass) -> list[Pass]:
    """On two examples, which batch statistics need. It can be missed if evaluation uses every weight."""
    found = _first_that_runs(model, inputs, 2, True, True)
    if found.graph.error is None:
        return [found]
    used = {value.name for node in evaluation.graph.nodes for value in node.inputs}
    if unused := [name for name, _ in model.named_parameters() if name not in used]:
        raise InputError(
            f"The model cannot be traced: it fails in training mode ({gist(found.graph.error)}), and "
            f"only that could show how {unused[0]} is used. Pass an example input that suits both modes."
        ) from found.graph.error
    return []
