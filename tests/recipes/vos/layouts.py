"""Small data sets in the layouts that the recipe reads."""

import json

import numpy as np

from jaxtrain.data.images import write_picture
from jaxtrain.data.masks import write_mask
from jaxtrain.data.scenes import Scene


def write_video(
    frames, masks, times=range(6), labelled=None, seed=0, size=(96, 128), relabel=lambda time, labels: labels
):
    scene = Scene([seed], size, (2, 2))
    for time in times:
        frame, labels = scene.render(time)
        write_picture(frames / f"{time:05d}.jpg", frame)
        if labelled is None or time in labelled:
            write_mask(masks / f"{time:05d}.png", relabel(time, labels))


def write_davis(root, resolution="480p"):
    for split, names in (("train", "ab"), ("val", "c")):
        for year in ("2016", "2017"):
            (root / "ImageSets" / year).mkdir(parents=True, exist_ok=True)
            (root / "ImageSets" / year / f"{split}.txt").write_text("\n".join(names))
        for name in names:
            write_video(
                root / "JPEGImages" / resolution / name, root / "Annotations" / resolution / name, seed=ord(name)
            )


def write_youtube(root):
    """In `valid`, every second frame is listed, and object 2 is first given at frame 4."""

    def write_meta(split, objects):
        entries = {str(label): {"frames": [f"{time:05d}" for time in times]} for label, times in objects.items()}
        (root / "2019" / split / "meta.json").write_text(json.dumps({"videos": {"v": {"objects": entries}}}))

    def folders(split):
        return (root / "2019" / split / kind / "v" for kind in ("JPEGImages", "Annotations"))

    write_video(*folders("train"), range(8))
    write_meta("train", {1: range(6), 2: [7]})
    write_video(*folders("valid"), range(2, 9, 2), (2, 4), relabel=lambda time, x: np.where(x == time // 2, x, 0))
    write_meta("valid", {1: [2, 4, 6, 8], 2: [4, 6]})
    write_video(*folders("valid_all_frames"), range(10), ())


def write_collection(root):
    write_davis(root / "DAVIS")
    write_youtube(root / "YTB")
    for seed, subset in enumerate(("COCO", "ECSSD")):
        write_video(*(root / "Static" / kind / subset for kind in ("JPEGImages", "Annotations")), range(2), seed=seed)
    return root
