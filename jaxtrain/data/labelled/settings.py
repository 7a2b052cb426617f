"""The `data` keys that the recipes on labelled images share."""

from typing import Any

CACHE = "cache"  # In a list of transforms, the ones before this marker run once for each example and are cached.


def data_settings() -> dict[str, Any]:
    """Returns the defaults of the `data` keys that this package reads, besides the engine's."""
    return dict(
        kind="multiclass",  # The kind of target is multiclass, binary, multilabel or regression.
        classes=[],  # The names of the classes or regression targets. If empty, they come from the training data.
        train_split="train",  # The split that is trained on.
        split="test",  # The split that is evaluated.
        val_share=0.15,  # The fraction of the images that is held out if the data has only a training split.
        cached_gb=4.0,  # The memory limit in GiB, for each split, on the results of the transforms before `cache`.
        # The columns of a CSV file with a header, or the one feature of a tfds data set, that hold the labels.
        # If empty, they are all columns but the first, or the data set's supervised label.
        label_columns=[],
        size=32,  # The side of the network's square input, in pixels.
        # The preprocessing and augmentation of training images, in order. Each entry is a built-in transform or
        # `file.py:function`, optionally with `=number`. The results of the entries before `cache` are cached.
        train_transforms=["resize", CACHE, "random_crop", "flip"],
        # The preprocessing of images in evaluation and prediction, in order. Each entry is a built-in transform or
        # `file.py:function`, optionally with `=number`.
        test_transforms=["resize", "centre_crop"],
        generated=dict(
            train=4000,  # The number of synthetic training images, which are used if `data.root` is empty.
            test=500,  # The number of synthetic test images, which are used if `data.root` is empty.
        ),
    )
