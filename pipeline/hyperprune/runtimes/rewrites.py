"""Changes to a graph that keep what it computes, and make its INT8 form quicker."""

import numpy as np
from onnx import helper

from hyperprune.runtimes.boxes import Found
from hyperprune.runtimes.graphs import MOVES, Graph, attribute, become
from hyperprune.runtimes.nodes import WEIGHTED

_INPUTS = 4  # the quick kernels take input channels in multiples of this
_OUTPUTS = 16  # and give output channels in multiples of this
_UNTYING = 1e-4  # of a score, at most


def pool_in_integers(graph: Graph) -> None:
    """A mean over the picture has no integer kernel, and an average of one pixel a slow one."""
    for node in graph.nodes:
        if node.op_type == "AveragePool" and {*attribute(node, "kernel_shape", [])} == {1}:
            if not any(attribute(node, "pads", [])) and not attribute(node, "ceil_mode", 0):
                strides = attribute(node, "strides", None)
                become(
                    node,
                    "MaxPool",
                    node.input,
                    kernel_shape=attribute(node, "kernel_shape", []),
                    strides=strides,
                )
        elif node.op_type == "ReduceMean" and (rank := len(graph.shape(node.input[0]))) > 3:
            given = node.input[-1] in graph.constants
            axes = graph.array(node.input[-1]) if given else attribute(node, "axes", [])
            if sorted(axis % rank for axis in axes) != list(range(2, rank)):
                continue
            if attribute(node, "keepdims", 1):
                become(node, "GlobalAveragePool", node.input[:1])
            else:
                pooled = graph.insert(node, "GlobalAveragePool", node.input[:1], f"{node.name}/pooled")
                become(node, "Flatten", [pooled])


def normalise_once(graph: Graph) -> None:
    """`(x - mean) / std` on an input in one pass, and after a `Resize`, where there are fewer pixels."""
    for port in graph.model.graph.input:
        shape, sub = graph.shape(port.name), graph.only_reader(port.name, "Sub")
        if len(shape) < 3 or not sub or not (div := graph.only_reader(sub.output[0], "Div")):
            continue
        each = (1, shape[1], *[1] * (len(shape) - 2))
        names = [sub.input[1], div.input[1]]
        if not all(name in graph.constants and graph.array(name).shape == each for name in names):
            continue
        mean, std = (graph.array(name).ravel() for name in names)
        values = {"scale": 1 / std, "bias": 0 * std, "mean": mean, "variance": np.ones_like(std)}
        constants = [graph.constant(f"{sub.name}/{name}", value) for name, value in values.items()]
        source, last = port.name, div
        resize = graph.only_reader(div.output[0], "Resize", besides="Shape")
        if resize and graph.shape(resize.output[0])[1:2] in ((shape[1],), (0,)) and not resize.input[1]:
            for reader in graph.readers[div.output[0]]:
                reader.input[0] = port.name
            attributes = {each.name: attribute(resize, each.name, None) for each in resize.attribute}
            source = graph.insert(resize, "Resize", resize.input, f"{resize.name}/first", **attributes)
            last = resize
        become(last, "BatchNormalization", [source, *constants], epsilon=0.0)


def pad_in_integers(graph: Graph) -> None:
    """The runtime would pad with zeros in float32, between a conversion from integers and one back."""
    for node in graph.nodes:
        if node.op_type != "Pad" or not (source := graph.dequantiser(node.input[0])):
            continue
        back = graph.only_reader(node.output[0], "QuantizeLinear")
        if back and back.input[1:] == source.input[1:]:  # the quantiser shares them if the padding allows
            node.input[:] = [source.input[0], node.input[1], source.input[2], *node.input[3:]]
            node.output[0] = back.output[0]
            graph.remove(back)


def widen_stems(graph: Graph) -> None:
    """Give a 3×3 convolution of three channels a fourth. With a stride or more taps, it does not pay."""
    for node in graph.nodes:
        if node.op_type != "Conv" or {attribute(node, "group", 1), *attribute(node, "strides", [])} != {1}:
            continue
        x, weights = (graph.dequantiser(name) for name in node.input[:2])
        if not x or not weights or weights.input[0] not in graph.constants:
            continue
        weight = graph.array(weights.input[0])
        if weight.shape[1:] == (3, 3, 3) and len(graph.readers[node.input[1]]) == 1:
            pads = np.zeros((weight.ndim, 2), np.int64)
            pads[1, 1] = _INPUTS - weight.shape[1]
            graph.constant(weights.input[0], np.pad(weight, pads))
            inputs = [x.input[0], graph.constant(f"{node.name}/pads", pads.T.ravel())]
            wider = graph.insert(node, "Pad", inputs, f"{node.name}/wider")
            node.input[0] = graph.insert(node, x.op_type, [wider, *x.input[1:]], f"{node.name}/input")


def widen_heads(graph: Graph) -> None:
    """Give a last convolution, of a few classes at each place, the further outputs that make it quick."""
    hidden: set[str] = set()  # the tensors that a layer follows
    for node in reversed(graph.nodes):
        if node.op_type in WEIGHTED or not hidden.isdisjoint(node.output):
            hidden.update(node.input)
        if node.op_type != "Conv" or node.output[0] in hidden or attribute(node, "group", 1) > 1:
            continue
        sources = [graph.dequantiser(name) for name in node.input[1:]]
        rounded = graph.only_reader(node.output[0], "QuantizeLinear")
        if not rounded or not all(each and each.input[0] in graph.constants for each in sources):
            continue
        outputs, inputs, *kernel = graph.constants[graph.producer[node.input[1]].input[0]].dims
        if outputs % _OUTPUTS == 0 or inputs % _INPUTS or {*kernel} == {1}:
            continue
        for i, source in enumerate(filter(None, sources), 1):  # the last channel is repeated
            rows = np.arange(outputs + -outputs % _OUTPUTS).clip(max=outputs - 1)
            wide = [
                graph.constant(f"{name}/wider", each[rows]) if (each := graph.array(name)).ndim else name
                for name in source.input
            ]
            node.input[i] = graph.insert(node, source.op_type, wide, f"{node.name}/wider{i}", axis=0)
        bounds = [graph.constant(f"{node.name}/bound{n}", np.array([n])) for n in (0, outputs, 1)]
        whole = graph.insert(rounded, rounded.op_type, rounded.input, f"{node.name}/whole")
        become(rounded, "Slice", [whole, *bounds])


def measure_integers(graph: Graph) -> None:
    """A whole tensor would be converted to float32, only for its shape to be read."""
    for node in graph.nodes:
        if node.op_type == "Shape" and (source := graph.dequantiser(node.input[0])):
            node.input[0] = source.input[0]


def break_ties(graph: Graph) -> None:
    """Scores from 8-bit logits tie, and mAP would then depend on the order in which the pictures are scored.

    So all those of a picture are lowered by a share that its boxes happen to give, and that is tiny.
    """
    if graph.outputs != {*Found._fields} or len(graph.shape("boxes")) != 2:
        return
    for side in (side for node in graph.nodes for side in (node.input, node.output)):
        side[:] = ["ties/scores" if name == "scores" else name for name in side]
    one, most = (graph.constant(f"ties/{x}", np.array(x, np.float32)) for x in (1.0, _UNTYING))
    graph.model.graph.node.extend(
        [
            helper.make_node("ReduceSum", ["boxes"], ["ties/sum"], keepdims=0),
            helper.make_node("Mod", ["ties/sum", one], ["ties/fraction"], fmod=1),
            helper.make_node("Mul", ["ties/fraction", most], ["ties/share"]),
            helper.make_node("Sub", [one, "ties/share"], ["ties/factor"]),
            helper.make_node("Mul", ["ties/scores", "ties/factor"], ["scores"]),
        ]
    )


def shield_float_layers(graph: Graph) -> None:
    """On loading, the runtime would itself quantise a layer that lies between integers, and crudely."""
    for node in graph.nodes:
        if node.op_type in (*WEIGHTED, "ConvTranspose") and node.input[1] in graph.constants:
            source = graph.producer.get(node.input[0])
            while source is not None and source.op_type in MOVES:
                source = graph.producer.get(source.input[0])
            if source is not None and source.op_type == "DequantizeLinear":
                node.input[0] = graph.insert(node, "Sum", [node.input[0]], f"{node.name}/float")
