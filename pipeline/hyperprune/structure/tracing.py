"""The ways in: `trace` finds a model's channel space, and `count_cost` just counts."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from itertools import chain, zip_longest

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hyperprune.errors import InputError, gist, suggest
from hyperprune.structure.calls import Call, Example
from hyperprune.structure.copying import duplicate, fold
from hyperprune.structure.cost import Cost
from hyperprune.structure.courses import explore, require_all_layers
from hyperprune.structure.depth import Depth, prove_depth
from hyperprune.structure.macs import dense_macs
from hyperprune.structure.parallel import undistributed
from hyperprune.structure.proof import Prover
from hyperprune.structure.quantisers import size_ranges, unsized_ranges
from hyperprune.structure.recording import DependsOnData
from hyperprune.structure.soundness import Entangled, require_sound_weights, untouched
from hyperprune.structure.space import ChannelSpace, ModelSource
from hyperprune.structure.trial import Pass, run, warmed_up


def trace(
    model: nn.Module,
    example_input: Example,
    exclude: Iterable[str] = (),
    depth: bool = False,
    width: bool = True,
) -> ChannelSpace:
    """Find the channels of `model` that can be removed. The model is left as it was.

    `example_input` is a batch, a tuple of the arguments of `forward`, or a dict of its keyword arguments.
    `exclude` holds glob patterns of modules whose output channels stay whole, and whose branches stay.
    With `depth`, residual branches can be removed too; without `width`, no channels can.
    """
    require_traceable(model := undistributed(model))
    calls = [Call.of(model, example_input)]
    return trace_calls(model, calls, excluded_by(model, exclude), model, depth=depth, width=width)


def trace_calls(
    model: nn.Module,
    calls: Sequence[Call],
    excluded: set[str],
    original: nn.Module,
    lends: bool = False,
    depth: bool = False,
    width: bool = True,
) -> ChannelSpace:
    """The channels that can be removed under all of `calls`. Costs are those of the first.

    `original` is the user's own model, of which `model` may be a copy or a part.
    With `lends`, other code reads activations that the model stores, so those stay whole like its outputs.
    """
    with torch.inference_mode(False):
        own = copy_of(model)
        folded = tuple(path for path, module in list(own.named_modules()) if fold(module))
        if unsized_ranges(own):
            with untouched(original):
                size_ranges(own, warmed_up(own, calls[0], False))
        try:
            passes = _passes(own, calls, original)
        except DependsOnData as error:
            raise InputError(
                f"The model cannot be traced: {error}. Use tensor operations such as torch.where, "
                "or prune a part of the model that ends before it."
            ) from None
        for each in () if lends else chain(*passes):
            each.graph.stored.clear()
        prover = Prover(own, passes, excluded)
        proven = prover.prove() if width else prover.all_whole()
        branches = prove_depth(own, prover.passes, excluded) if depth else Depth()
        origin = ModelSource(folded, sum(p.numel() for p in model.parameters()), passes[0][0].inputs.batch)
        return ChannelSpace(own, origin, proven.flow, proven.layout, branches)


def _passes(model: nn.Module, calls: Sequence[Call], original: nn.Module) -> list[list[Pass]]:
    """For each call, and each further course that it can take, a pass in each mode."""
    passes = []
    for call in calls:
        evaluation = _evaluation_pass(model, call, original)
        passes.append(modes := [evaluation, *_training_pass(model, call, original, evaluation)])
        with untouched(original):
            others = [explore(model, each).others for each in modes]
        passes += [list(filter(None, pair)) for pair in zip_longest(*others)]
    require_all_layers(model, [each.graph for each in chain(*passes)])
    return passes


def count_cost(model: nn.Module, example_input: Example | Call) -> Cost[int]:
    """The MACs of one example in eval mode, and the parameters, of any model that runs."""
    _require_built(model)
    evaluation = _evaluation_pass(copy_of(model, share_weights=True), Call.of(model, example_input), None)
    macs = sum(map(dense_macs, evaluation.graph.nodes))
    return Cost(round(macs / evaluation.inputs.batch), sum(p.numel() for p in model.parameters()))


def _require_built(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected an nn.Module, not {type(model).__name__}. Build the model first.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("The model has lazy layers without weights. Run it on one batch first.")


def require_traceable(model: nn.Module) -> None:
    _require_built(model)
    if any(isinstance(m, torch.jit.ScriptModule) or hasattr(m, "_orig_mod") for m in model.modules()):
        raise InputError("The model cannot be traced: it is scripted or compiled. Pass the plain model.")
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            raise InputError(f"{path} is in DistributedDataParallel. Put its `.module` in its place.")
    require_sound_weights(model)


def copy_of(model: nn.Module, share_weights: bool = False) -> nn.Module:
    try:
        return duplicate(model, share_weights)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({gist(error)}). Remove the attribute that copy.deepcopy refuses."
        ) from error


def excluded_by(model: nn.Module, exclude: Iterable[str]) -> set[str]:
    """The paths of the modules that match or say `stays_whole`, and of everything inside them."""
    if not isinstance(exclude, Iterable) or isinstance(exclude, nn.Module):
        raise InputError(f"exclude: expected a list of module paths, not {type(exclude).__name__}.")
    patterns = [exclude] if isinstance(exclude, str) else exclude
    aliases = dict(model.named_modules(remove_duplicate=False))
    inside = {child for m in model.modules() if getattr(m, "stays_whole", False) for child in m.modules()}
    for pattern in patterns:
        matches = [module for path, module in aliases.items() if fnmatchcase(path, str(pattern))]
        if not matches:
            hint = suggest(str(pattern), filter(None, aliases))
            raise InputError(f"exclude: {pattern!r} matches no module. {hint}")
        inside.update(child for module in matches for child in module.modules())
    return {path for path, module in aliases.items() if module in inside}


def _first_that_runs(
    model: nn.Module, inputs: Call, size: int, training: bool, original: nn.Module | None
) -> Pass:
    """With the `original` that `model` was copied from, the pass is strict, and must keep away from that."""
    for attempt in (inputs.resized(size), inputs):
        with nullcontext() if original is None else untouched(original):
            warmed_up(model, attempt, training)
            graph = run(model, attempt, training, strict=original is not None)
        if isinstance(graph.error, Entangled):
            raise graph.error
        if graph.dependence:
            raise DependsOnData(graph.dependence)
        if graph.error is None:
            break
    return Pass(attempt, training, graph)


def _evaluation_pass(model: nn.Module, inputs: Call, original: nn.Module | None) -> Pass:
    """On one example, which is what costs are counted for."""
    if not inputs.tensors or not inputs.tensors[0].numel():
        raise InputError(
            "The example input holds no data. Pass a batch as a tensor, or a tuple or dict of tensors."
        )
    found = _first_that_runs(model, inputs, 1, False, original)
    if found.graph.error is not None:
        shapes = ", ".join("×".join(map(str, tensor.shape)) for tensor in inputs.tensors)
        raise InputError(
            f"The model fails on the example input of shape {shapes} ({gist(found.graph.error)}). "
            "Pass a batch that the model accepts, on its device."
        ) from found.graph.error
    if original is not None and not found.graph.outputs:
        raise InputError(
            "The model cannot be traced: it returns no tensor. Return one, or a tuple or dict of them."
        )
    return found


def _training_pass(model: nn.Module, inputs: Call, original: nn.Module, evaluation: Pass) -> list[Pass]:
    """On two examples, which batch statistics need. It can be missed if evaluation uses every weight."""
    found = _first_that_runs(model, inputs, 2, True, original)
    if found.graph.error is None:
        return [found]
    used = {value.name for node in evaluation.graph.nodes for value in node.inputs}
    if unused := [name for name, _ in model.named_parameters() if name not in used]:
        raise InputError(
            f"The model cannot be traced: it fails in training mode ({gist(found.graph.error)}), and "
            f"only that could show how {unused[0]} is used. Pass an example input that suits both modes."
        ) from found.graph.error
    return []
