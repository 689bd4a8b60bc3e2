"""Element-wise operations, pooling, norms and reductions."""

from collections.abc import Callable

from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Node, Value
from hyperprune.structure.ties import Ids

# Those that ATen tags as pointwise need not be listed.
ELEMENTWISE = """
    abs acos add addcdiv addcmul asin atan atan2 ceil clamp clamp_max clamp_min clip copy cos cosh div erf
    exp exp2 expm1 floor floor_divide fmod frac hypot lerp log log10 log1p log2 logaddexp logit masked_fill
    maximum minimum mul nan_to_num neg pow reciprocal remainder round rsqrt rsub sign sin sinh sqrt square sub
    tan trunc where eq ge gt le lt ne isfinite isinf isnan logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_not bitwise_or bitwise_xor
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 rrelu selu
    sigmoid silu softplus softshrink tanh threshold
    dropout alpha_dropout feature_dropout feature_alpha_dropout bernoulli normal uniform fill zero
    empty_like full_like ones_like rand_like randn_like zeros_like
"""
FACTORIES = "empty full ones rand randn zeros new_empty new_full new_ones new_zeros"
REDUCTIONS = "sum mean var std var_mean std_mean amax amin max min linalg_vector_norm"
REDUCTIONS += " argmax argmin all any _is_all_true _is_any_true logsumexp median prod"

# Operations on the last few axes, and how many.
SPATIAL = {
    **{
        name.format(n): n
        for n in (1, 2, 3)
        for name in (
            "avg_pool{}d",
            "max_pool{}d",
            "max_pool{}d_with_indices",
            "adaptive_avg_pool{}d",
            "adaptive_max_pool{}d",
            "upsample_nearest{}d",
            "_upsample_nearest_exact{}d",
        )
    },
    **dict.fromkeys(["upsample_bilinear2d", "upsample_bicubic2d", "tril", "triu"], 2),
    **dict.fromkeys(["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"], 2),
    "upsample_linear1d": 1,
    "upsample_trilinear3d": 3,
}


def elementwise(flow: Flow, node: Node) -> None:
    flow[node.output] = flow.broadcast(node, [(flow[x], x.shape) for x in node.inputs], node.output.ndim)


def factory(flow: Flow, node: Node) -> None:
    """The trial cut shows whether the sizes follow the widths."""
    flow[node.output] = [flow.blank(length) for length in node.output.shape]


def spatial(flow: Flow, node: Node) -> None:
    axes = flow.without(node.first, range(-SPATIAL[node.op], 0), f"{node.title} runs across them")
    for output in node.outputs:
        flow[output] = axes


def max_unpool(flow: Flow, node: Node) -> None:
    dims = range(-len(node.args["output_size"]), 0)
    operands = [(flow.without(x, dims, f"{node.title} runs across them"), x.shape) for x in node.inputs]
    flow[node.output] = flow.broadcast(node, operands, node.output.ndim)


def grid_sample(flow: Flow, node: Node) -> None:
    x, grid = node.inputs
    flow.pin_all([grid], f"{node.title} reads them as coordinates")
    flow[node.output] = flow.without(x, [0, *range(2, x.ndim)], f"{node.title} runs across them")


def _per_channel(flow: Flow, node: Node, ids: Ids | None) -> Ids | None:
    """Tie `ids` to the node's vectors: scales, shifts, statistics, slopes."""
    return flow.meet(node, ids, *(flow[vector][0] for vector in node.inputs[1:] if vector.shape > (1,)))


def batch_norm(flow: Flow, node: Node) -> None:
    x = node.first
    others = [0, *range(2, x.ndim)]
    if node.op == "batch_norm" and node.args["running_mean"] is None:
        axes = flow.reduce(node, x, others)
    else:
        axes = flow.without(x, others, f"{node.title} mixes channels")
    axes[1] = _per_channel(flow, node, axes[1])
    flow[node.output] = axes
    flow.describe(node.scope.path, num_features=[axes[1]])


def prelu(flow: Flow, node: Node) -> None:
    axes = flow[node.first]
    if node.args["weight"].shape > (1,):
        axes[1] = _per_channel(flow, node, axes[1])
        flow.describe(node.scope.path, num_parameters=[axes[1]])
    flow[node.output] = axes


def group_norm(flow: Flow, node: Node) -> None:
    """Groups that shrink take gate-weighted statistics. Removing whole ones needs none."""
    x, groups = node.first, node.args["num_groups"]
    axes = flow.without(x, range(2, x.ndim), f"{node.title} mixes channels")
    axes[1] = _per_channel(flow, node, axes[1])
    if groups == 1 or not flow.loses_whole_groups(node, axes[1], usually=True):
        flow.tie_across(axes[1], (groups, -1), 1)
        flow.reduce(node, x, range(1, x.ndim))
    elif (kept := flow.tie_across(axes[1], (groups, -1), 0)) is not None:
        flow.counts[node] = {"num_groups": kept}
        flow.describe(node.scope.path, num_groups=[kept])
    flow[node.output] = axes
    flow.describe(node.scope.path, num_channels=[axes[1]])


def layer_norm(flow: Flow, node: Node) -> None:
    count = len(node.args["normalized_shape"])
    flow.reduce(node, node.first, range(-count, 0))
    elementwise(flow, node)
    flow.describe(node.scope.path, normalized_shape=flow[node.output][-count:])


def _dims(node: Node, x: Value) -> list[int]:
    dims = node.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in dims] if x.ndim else []


def reduction(flow: Flow, node: Node) -> None:
    x, args = node.first, node.args
    dims = _dims(node, x)
    positions_used = node.op in ("max", "min") and node.outputs[-1] in flow.used and len(node.outputs) > 1
    if positions_used or args.get("ord", 2) <= 0:
        axes = flow.without(x, dims, f"{node.title} mixes channels")
    else:
        correction = args.get("unbiased", args.get("correction", 0))
        axes = flow.reduce(node, x, dims, 1 if correction is None else float(correction))
    for output in node.outputs:
        if output.ndim == x.ndim:
            flow[output] = [None if dim in dims else ids for dim, ids in enumerate(axes)]
        else:
            flow[output] = [ids for dim, ids in enumerate(axes) if dim not in dims]


def softmax(flow: Flow, node: Node) -> None:
    flow[node.output] = flow.reduce(node, node.first, _dims(node, node.first))


def along(flow: Flow, node: Node) -> None:
    """Operations that mix or reorder the entries of some axes, and leave the other axes alone."""
    x = node.first
    dims = node.args.get("dims") or _dims(node, x)
    axes = flow.without(x, dims, f"{node.title} runs across them")
    for output in node.outputs:
        flow[output] = axes


def glu(flow: Flow, node: Node) -> None:
    axes, dim = flow[node.first], node.args["dim"]
    axes[dim] = flow.tie_across(axes[dim], (2, -1), 1)
    flow[node.output] = axes


def declared(flow: Flow, node: Node) -> None:
    """A layer that its user registered as channel-wise."""
    width = node.output.shape[1:2]
    tied = []
    for value in node.inputs:
        dims = [1] if value in node.args["inputs"] else range(value.ndim)
        axis = next((dim for dim in dims if width and value.shape[dim : dim + 1] == width), None)
        flow.without(
            value, [dim for dim in range(value.ndim) if dim != axis], f"{node.title} runs across them"
        )
        if axis is not None:
            tied.append(flow[value][axis])
    ids = flow.meet(node, *tied)
    for output in node.outputs:
        flow[output] = [
            ids if (dim, length) == (1, *width) else None for dim, length in enumerate(output.shape)
        ]


def proposals(flow: Flow, node: Node) -> None:
    flow.pin_all(node.inputs, "regions are proposed from them")


def quantiser(flow: Flow, node: Node) -> None:
    axes, axis = flow[node.first], node.args["axis"]
    if ranges := [flow[each][0] for each in node.args["ranges"] if each.shape > (1,)]:
        axes[axis] = flow.meet(node, axes[axis], *ranges)
    flow[node.output] = axes


OPS: dict[str, Callable[[Flow, Node], None]] = {
    **dict.fromkeys(ELEMENTWISE.split(), elementwise),
    **dict.fromkeys(FACTORIES.split(), factory),
    **dict.fromkeys(REDUCTIONS.split(), reduction),
    **dict.fromkeys(SPATIAL, spatial),
    **dict.fromkeys(["max_unpool2d", "max_unpool3d"], max_unpool),
    **dict.fromkeys(["batch_norm", "instance_norm"], batch_norm),
    **dict.fromkeys(["layer_norm", "rms_norm"], layer_norm),
    **dict.fromkeys(["log_softmax", "cumsum", "cumprod", "sort", "topk", "roll", "flip"], along),
    "grid_sampler": grid_sample,
    "group_norm": group_norm,
    "prelu": prelu,
    "softmax": softmax,
    "glu": glu,
    "channelwise": declared,
    "proposals": proposals,
    "quantiser": quantiser,
}
