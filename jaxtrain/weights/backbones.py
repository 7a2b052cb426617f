"""Loading a backbone's pretrained weights into any model."""

from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.registry import WeightsLayout
from jaxtrain.patterns import matches
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, mismatched_variables, refuse_extra_tensors, torch_name


def backbone_variables(
    layout: WeightsLayout, shapes: Variables, prefix: str, tensors: Tensors, origin: str
) -> Variables:
    """Returns the variables below the module `prefix`, by their dotted names in `shapes`, from a file's tensors.

    The file holds either the backbone alone, or a whole model that has it under the same prefix.
    """
    own_prefix = "".join(f"{name}." for name in (prefix, layout.part) if name)
    full_names = {}
    for name in named_leaves(shapes):
        collection, _, path = name.partition(".")
        if path.startswith(own_prefix):
            full_names[f"{collection}.{path.removeprefix(own_prefix)}"] = name
    all_shapes = named_leaves(shapes)
    wanted = {name: all_shapes[full_name] for name, full_name in full_names.items()}

    inside = {name.removeprefix(own_prefix): x for name, x in tensors.items() if name.startswith(own_prefix)}
    renamed = layout.rename(inside or tensors)
    expected = set(map(torch_name, wanted))
    if 2 * len(expected & renamed.keys()) < len(expected):
        raise UsageError(
            f"{origin} holds another kind of network: it has only {len(expected & renamed.keys())} of the backbone's "
            f"{len(expected)} tensors. Name the backbone that these weights are for, or other weights."
        )
    absent = mismatched_variables(wanted, renamed, layout.optional)
    present = {name: shape for name, shape in wanted.items() if name not in absent}
    loaded = from_torch(present, renamed, origin, layout.defaults)
    refuse_extra_tensors(wanted, {name: x for name, x in renamed.items() if not matches(name, layout.unused)}, origin)
    return {full_names[name]: value for name, value in loaded.items()}


def pretrained_backbone(layout: WeightsLayout, prefix: str, source: str, shapes: Variables) -> Variables:
    """Returns the `backbone_variables` of `model.pretrained`, which may be empty."""
    if not source:
        return {}
    return backbone_variables(layout, shapes, prefix, read_pretrained(source), f"model.pretrained={source}")
