"""The `data` keys of the recipes on labelled images."""

from typing import Any

CACHE = "cache"  # What comes before it in a list of transforms is done once for each example, and kept.


def data_settings() -> dict[str, Any]:
    """The keys of a config's `data` that this package reads, besides the engine's."""
    return dict(
        kind="multiclass",  # Or binary, multilabel or regression.
        classes=[],  # Their names, or those of the regressed quantities; empty: what the training data has.
        train_split="train",  # What is trained on.
        split="test",
        val_share=0.15,  # The share of the images that is held out if the data has only a training split.
        cached_gb=4.0,  # The most memory that the results of the transforms before `cache` take, for each split.
        label_columns=[],  # Of a CSV with a header, or the feature of a tfds data set; empty: all but the first.
        size=32,  # The side of the network's input.
        # In order. Each is a built-in one or `file.py:function`.
        train_transforms=["resize", CACHE, "random_crop", "flip"],
        test_transforms=["resize", "centre_crop"],  # Likewise.
        generated=dict(train=4000, test=500),  # Used while `root` is empty.
    )
