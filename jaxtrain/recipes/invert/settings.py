"""The typed settings that the recipe's traced code reads."""

from dataclasses import dataclass
from typing import Self

from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from


@dataclass(frozen=True)
class LossWeights:
    """The config's `loss.weights` section."""

    cross_entropy: float
    statistics: float
    prior: float


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section."""

    weights: LossWeights
    features: str
    by_class: bool
    std: bool
    projections: int
    jitter: int


@dataclass(frozen=True)
class ReconstructSettings:
    """The config's `reconstruct` section."""

    distortion: float
    blocks: int
    width: int


@dataclass(frozen=True)
class InversionSettings:
    """What the networks and the loss depend on, for either goal."""

    goal: str
    precision: str
    loss: LossSettings
    reconstruct: ReconstructSettings
    image_size: int
    image_count: int  # How many images the goal `invert` optimises.
    class_count: int
    classifier_backbone: str
    judge_backbone: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config,
            image_size=config.data.size,
            image_count=config.invert.images,
            class_count=len(config.data.classes),
            classifier_backbone=config.classifier.model.name,
            judge_backbone=config.judge.model.name,
        )

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.image_size, self.image_size, 3
