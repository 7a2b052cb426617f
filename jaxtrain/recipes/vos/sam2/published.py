"""The authors' trained weights: on the Hugging Face hub, or in their own `.pt` files."""

import re

import numpy as np

from jaxtrain.errors import UsageError
from jaxtrain.trees import Tensors, Variables
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, refuse_extra_tensors

_ADVICE = "Or download its model.safetensors on another machine, and pass --config.model.pretrained=FILE."
_ONLY_SINCE_2_1 = ("occlusion_spatial_embedding_parameter", "temporal_positional_encoding_projection_layer.weight")
_FREQUENCIES = "prompt_encoder.shared_embedding.positional_embedding"
_MLP3 = r"(hypernetworks_mlps\.\d|iou_prediction_head|pred_obj_score_head|object_pointer_proj)"
# From the authors' names to the hub's, applied in order.
_RENAMES = (
    (r"^image_encoder\.trunk", "vision_encoder.backbone"),
    (r"^image_encoder\.neck\.convs\.(\d)\.conv", r"vision_encoder.neck.convs.\1"),
    (r"^sam_", ""),
    (r"\.norm", ".layer_norm"),
    (r"patch_embed\.proj\.", "patch_embed.projection."),
    (r"^memory_encoder\.out_proj", "memory_encoder.projection"),
    (r"\.out_proj", ".o_proj"),
    (r"\.mlp\.layers\.0", ".mlp.proj_in"),
    (r"\.mlp\.layers\.1", ".mlp.proj_out"),
    (r"^obj_ptr_proj", "object_pointer_proj"),
    (_MLP3 + r"\.layers\.0", r"\1.proj_in"),
    (_MLP3 + r"\.layers\.1", r"\1.layers.0"),
    (_MLP3 + r"\.layers\.2", r"\1.proj_out"),
    (r"^prompt_encoder\.pe_layer\..*", _FREQUENCIES),
    *(
        (rf"mask_downscaling\.{index}", f"mask_embed.{name}")
        for index, name in {0: "conv1", 1: "layer_norm1", 3: "conv2", 4: "layer_norm2", 6: "conv3"}.items()
    ),
    *(
        (rf"output_upscaling\.{index}", f"upscale_{name}")
        for index, name in {0: "conv1", 1: "layer_norm", 3: "conv2"}.items()
    ),
    (r"mask_downsampler\.encoder\.12\.", "mask_downsampler.final_conv."),
    *((rf"mask_downsampler\.encoder\.{3 * layer}\.", f"mask_downsampler.layers.{layer}.conv.") for layer in range(4)),
    *(
        (rf"mask_downsampler\.encoder\.{3 * layer + 1}\.", f"mask_downsampler.layers.{layer}.layer_norm.")
        for layer in range(4)
    ),
    (r"\.pix_feat_proj", ".feature_projection"),
    (r"\.fuser", ".memory_fuser"),
    (r"\.dwconv", ".depthwise_conv"),
    (r"\.pwconv", ".pointwise_conv"),
    (r"\.gamma$", ".scale"),
    (r"^maskmem_tpos_enc", "memory_temporal_positional_encoding"),
    (r"^obj_ptr_tpos_proj", "temporal_positional_encoding_projection_layer"),
    (r"^no_obj_embed_spatial", "occlusion_spatial_embedding_parameter"),
    (r"^no_obj_ptr", "no_object_pointer"),
    (r"^no_mem_embed", "no_memory_embedding"),
    (r"^no_mem_pos_enc", "no_memory_positional_encoding"),
)


def hub_name(authors_name: str) -> str:
    for pattern, replacement in _RENAMES:
        authors_name = re.sub(pattern, replacement, authors_name)
    return authors_name


def with_hub_names(tensors: Tensors) -> Tensors:
    """Renames the tensors of one of the authors' files, and refuses those of SAM 2.0 in either naming."""
    if "maskmem_tpos_enc" in tensors:
        tensors = {hub_name(name): tensor for name, tensor in tensors.items()}
        rows = [tensors.pop(name) for name in sorted(tensors) if name.startswith("prompt_encoder.point_embeddings.")]
        if rows and _FREQUENCIES in tensors:
            tensors["prompt_encoder.point_embed.weight"] = np.concatenate(rows)
            tensors["shared_image_embedding.positional_embedding"] = tensors[_FREQUENCIES]
    if "no_memory_embedding" in tensors and not any(name in tensors for name in _ONLY_SINCE_2_1):
        raise UsageError(
            "These are weights of SAM 2.0, which lack the occlusion embedding and the time projection. "
            "Use those of SAM 2.1, such as facebook/sam2.1-hiera-tiny."
        )
    return tensors


def published_variables(source: str, shapes: Variables) -> Variables:
    """Loads all variables from `source`: a file, or a hub name with an optional `@revision`."""
    tensors, origin = with_hub_names(read_pretrained(source, advice=_ADVICE)), f"model.pretrained={source}"
    variables = from_torch(shapes, tensors, origin)
    refuse_extra_tensors(shapes, tensors, origin)
    return variables
