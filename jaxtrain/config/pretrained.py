"""The presets that name a backbone with its weights on the Hugging Face hub. Several recipes offer them."""

from typing import NamedTuple


class Pretrained(NamedTuple):
    backbone: str
    weights: str
    first_layers: tuple[str, ...]  # Globs of those that cost the most to fine-tune and matter least.
    is_transformer: bool = False  # These need a far lower learning rate.

    def settings(self, prefix: str, convnet_lr_scale: float = 0.5) -> dict:
        """Returns the overrides that fine-tune this as `model.backbone`, whose tensors start with the `prefix`."""
        group = dict(match=[f"{prefix}.*"], lr_scale=0.01 if self.is_transformer else convnet_lr_scale)
        groups = {"backbone": group}
        if self.backbone.startswith("dinov2"):
            groups["stem"] = dict(match=[f"{prefix}.stem.*"], lr_scale=1.0)  # It has no pretrained weights.
        return {
            "model.backbone": self.backbone,
            "model.pretrained": self.weights,
            "optimizer.frozen": [f"{prefix}.{layers}" for layers in self.first_layers],
            "optimizer.groups": groups,
        }


_RESNET_STEM = ("conv1.*", "bn1.*", "layer1.*")
_VIT_LAYERS = ("vit.embeddings.*", "vit.encoder.layer.[0-7].*")
PRETRAINED = {
    **{name: Pretrained(name, f"timm/{name}.a1_in1k", _RESNET_STEM) for name in ("resnet18", "resnet34", "resnet50")},
    "mobilenetv2": Pretrained("mobilenetv2", "timm/mobilenetv2_100.ra_in1k", ("features.[0-3].*",)),
    "dinov2": Pretrained(
        "dinov2_small",
        "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
        _VIT_LAYERS,
        is_transformer=True,
    ),
    "dinov2_base": Pretrained(
        "dinov2_base", "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415", _VIT_LAYERS, is_transformer=True
    ),
    "hiera": Pretrained(
        "hiera_tiny",
        "facebook/sam2.1-hiera-tiny",
        ("patch_embed.*", "pos_embed*", "blocks.[0-2].*"),
        is_transformer=True,
    ),
}
