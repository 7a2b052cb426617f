"""Writing the images out."""

import re
from pathlib import PurePath

import jax
from ml_collections import ConfigDict

from jaxtrain.data.images import write_picture
from jaxtrain.data.labelled.listing import list_split, list_unlabelled
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.nn.imagenet import as_pixels
from jaxtrain.recipes.invert import model
from jaxtrain.trees import Variables


def write_inverted(config: ConfigDict, variables: Variables, request: Request) -> None:
    """As class folders, which `classify` can train on."""
    if request.input or request.mask or request.absent:
        raise UsageError("With goal=invert the images are the result itself, so predict takes only --output.")
    images = as_pixels(variables["params"]["images"])
    for index, label in enumerate(model.intended_classes(config)):
        folder = re.sub(r"[^\w -]", "_", config.data.classes[label])
        write_picture(request.output / folder / f"{index:05d}.png", images[index])


def write_reconstructed(config: ConfigDict, variables: Variables, request: Request) -> None:
    """The network undoes only its own run's distortion, so this applies that to the input, or to the held-out split."""
    request.refuse_mask()
    request.destination.refuse_inside(request.input)
    listing = list_unlabelled(request.input) if request.input else list_split(config.data, config.data.split)
    source = LabelledImages(config.data, listing._replace(labels=[]))

    @jax.jit
    def versions(variables: Variables, images: jax.Array) -> dict[str, jax.Array]:
        distorted = model.distorted(variables, images)
        return {"distorted": distorted, "corrected": model.corrected(config, variables, distorted)}

    size = config.test.batch_size
    for number, batch in enumerate(source.batches(size)):
        for folder, images in versions(variables, batch["image"]).items():
            for index, image in enumerate(as_pixels(images), number * size):
                write_picture(request.output / folder / f"{index:05d}_{PurePath(source.names[index]).stem}.png", image)
