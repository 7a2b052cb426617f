"""Writes the inverted or the reconstructed images."""

import re
from pathlib import PurePath

import jax
from ml_collections import ConfigDict

from jaxtrain.data.images import write_picture
from jaxtrain.data.labelled.listing import list_split, list_unlabelled
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.nn.imagenet import imagenet_denormalise
from jaxtrain.recipes.invert import model
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.trees import Variables


def write_inverted(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes the optimised images into class folders, on which `classify` can train."""
    if request.input or request.mask or any(request.prompts):
        raise UsageError("With goal=invert the images are the result itself, so predict takes only --output.")
    images = imagenet_denormalise(variables["params"]["images"])
    labels = model.target_labels(InversionSettings.from_config(config))
    for index, label in enumerate(labels):
        folder = re.sub(r"[^\w -]", "_", config.data.classes[label])
        write_picture(request.output / folder / f"{index:05d}.png", images[index])


def write_reconstructed(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes the `distorted` and `corrected` versions of `--input`, or else of the held-out split.

    The images are distorted first, because the corrector undoes only the distortion of its own run.
    """
    request.refuse_mask()
    request.destination.refuse_inside(request.input)
    listing = list_unlabelled(request.input) if request.input else list_split(config.data, config.data.split)
    source = LabelledImages(config.data, listing._replace(labels=[]))
    settings = InversionSettings.from_config(config)

    @jax.jit
    def distort_and_correct(variables: Variables, images: jax.Array) -> dict[str, jax.Array]:
        distorted = model.distort(variables, images)
        return {"distorted": distorted, "corrected": model.correct(settings, variables, distorted)}

    batch_size = config.test.batch_size
    for batch_index, batch in enumerate(source.batches(batch_size)):
        for folder, images in distort_and_correct(variables, batch["image"]).items():
            for index, image in enumerate(imagenet_denormalise(images), start=batch_index * batch_size):
                stem = PurePath(source.names[index]).stem
                write_picture(request.output / folder / f"{index:05d}_{stem}.png", image)
