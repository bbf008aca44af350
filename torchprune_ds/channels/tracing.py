"""Following labels through the graph that ``torch.export`` records."""

import contextlib
import io
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._compat import plain_name, schema_arguments
from ..model.replicas import Replica
from ..model.resizing import stored_tensors
from ..model.targets import plain_modules
from ..sharding import Ranks
from ..training.calls import Call, tensors_in
from . import layer_rules as layers
from . import shape_rules as shapes
from .context import OUTPUT, Op, Record
from .labels import Value

Rule = Callable[[Op], Value | list[Value]]

# Patterns of operators' names. Any other that torch tags as pointwise is, and the rest are opaque.
RULES: dict[str, Rule] = {
    "linear": layers.linear,
    "matmul|mm|bmm|addmm": layers.product,
    r"conv(_transpose)?\dd": layers.convolution,
    "batch_norm|instance_norm|group_norm": layers.channel_norm,
    "layer_norm|rms_norm": layers.layer_norm,
    "prelu": layers.prelu,
    "embedding": layers.embedding,
    "scaled_dot_product_attention": layers.attention,
    "to|type_as|contiguous|clone|detach|alias": shapes.same,
    r"\w*dropout|(zeros|ones|empty|full|rand|randn)_like": shapes.like,
    r"new_\w+|_assert\w+": shapes.unlabelled,
    "hard(swish|sigmoid|tanh)|relu6?|leaky_relu|[cs]?elu|gelu|silu|mish": shapes.pointwise,
    "softplus|masked_fill|where|rsub|square|copy": shapes.pointwise,
    "expand|expand_as": shapes.expand,
    "permute|transpose|t|movedim|swapaxes|mT|numpy_T": shapes.permute,
    "(view|reshape)(_as)?|(un)?flatten|(un)?squeeze": shapes.reshape,
    "slice|narrow|split|split_with_sizes|chunk": shapes.pieces,
    "cat|concat|stack": shapes.concatenate,
    r"\w*(_pool|upsample_\w+)\dd(_with_indices)?": shapes.spatial,
    "pad": shapes.pad,
    "mean|sum|amax|amin|var|std|var_mean|linalg_vector_norm|(log_)?softmax|cumsum": shapes.along,
    "roll|flip|select|unbind|index_select": shapes.along,
}
# Under these names a model, in timm for one, repeats the input size of its last layer.
FEATURE_COUNTS = "num_features", "head_hidden_size", "in_features"
# The name under which the traced wrapper holds the model.
PREFIX = "model."


class _Flat(nn.Module):
    """Export knows only some containers, so this returns a list."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in(self.model(*args, **kwargs))


def trace(model: nn.Module, example: Call) -> Record:
    replica = Replica(model).module
    program, record = _export(replica, example), Record()
    modules, tensors = plain_modules(model), stored_tensors(model)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    signature, saved = program.graph_signature, set(map(plain_name, model.state_dict()))
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    values: dict[fx.Node, Any] = {}

    def value_of(node: fx.Node) -> Any:
        """Stored tensors get labels at their first use, so that labels follow the data's way."""
        if node in values or node.name not in names:
            return values.get(node)
        name = first_names[id(tensors[plain_name(names[node.name].removeprefix(PREFIX))])]
        if name not in record.stored:
            shape, is_weight = tuple(tensors[name].shape), isinstance(tensors[name], nn.Parameter)
            axes = tuple(record.labels.fresh(size) if size > 1 else None for size in shape)
            record.stored[name] = Value(shape, axes, name if is_weight else None)
            if name not in saved or ".parametrizations." in f".{name}":
                record.labels.pin(f"{name} is not a plain, saved tensor", *axes)
        return record.stored[name]

    for node in program.graph.nodes:
        if node.op == "output":
            for value in map(value_of, node.all_input_nodes):
                record.labels.pin(OUTPUT, *getattr(value, "axes", ()))
        elif node.target is operator.getitem:
            values[node] = value_of(node.args[0])[node.args[1]]
        elif node.name not in names:
            op = _op_of(node, value_of, record, modules)
            found = _rule_for(op)(op)
            is_several = isinstance(node.meta.get("val"), tuple | list)
            values[node] = found if is_several or isinstance(found, Value) else found[0]
    for reader, ids in record.readers[-1:]:
        for path in (path for path in modules if reader.startswith(f"{path}.".lstrip("."))):
            record.note_size(modules[path], path, ids, FEATURE_COUNTS, is_certain=False)
    return record


def _export(model: nn.Module, example: Call) -> torch.export.ExportedProgram:
    args, kwargs = example.to(Ranks(model).device)[:2]
    # An example that the model itself cannot take should fail with the model's own error.
    with torch.no_grad():
        example.run(model, Ranks(model).device)
    try:
        # On failure it would print the whole graph so far.
        with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            return torch.export.export(_Flat(model), (args, kwargs), strict=False)
    except Exception as error:
        problem = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"channels are found by torch.export, which cannot trace this model: {problem}"
        ) from error


def _op_of(
    node: fx.Node, value_of: Callable[[fx.Node], Any], record: Record, modules: dict[str, nn.Module]
) -> Op:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    result = node.meta.get("val")
    results = result if isinstance(result, tuple | list) else [result]
    # A size that depends on the data counts as none, which no rule takes for a channel.
    sizes = [
        tuple(size if type(size) is int else 0 for size in getattr(each, "shape", ()))
        for each in results
    ]
    callers = (path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()))
    paths = (plain_name(f"{path}.").removeprefix(PREFIX)[:-1] for path in callers)
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", node.name)
    named = schema_arguments(node.target, args, kwargs)
    path = next((path for path in paths if path in modules), "")
    return Op(record, modules, name.removesuffix("_"), node.target, named, sizes, path)


def _rule_for(op: Op) -> Rule:
    has_tensor = bool(op.operands()) and not any(0 in shape for shape in op.shapes)
    if not has_tensor or not hasattr(op.target, "tags"):
        return shapes.opaque
    rule = next((rule for names, rule in RULES.items() if re.fullmatch(names, op.name)), None)
    return rule or (shapes.pointwise if torch.Tag.pointwise in op.target.tags else shapes.opaque)
