"""One small data set, written in each format."""

import json

import numpy as np
from PIL import Image

NAMES = ["cat", "no", "traffic light"]
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)
# Height and width, and boxes as left, top, width, height and class.
IMAGES = {
    "a": ((60, 80), [(4, 6, 30, 20, 0), (40, 30, 25, 24, 2)]),
    "b": ((90, 50), [(10, 20, 22, 40, 1)]),
    "c": ((64, 64), []),
    "d": ((40, 100), [(70, -5, 40, 30, 0)]),
}


def save_images(folder):
    """Each box is filled with its class's colour. The image without boxes is grey."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, (size, boxes) in IMAGES.items():
        pixels = np.zeros((*size, 3) if boxes else size, np.uint8)
        for left, top, width, height, label in boxes:
            pixels[max(top, 0) : top + height, left : left + width] = COLOURS[label]
        Image.fromarray(pixels).save(folder / f"{name}.png")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def coco(root, split, ids=(7, 20, 21)):
    save_images(root / split)
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": x} for i, x in zip(ids, NAMES, strict=True)],
    }
    for id, (name, ((height, width), boxes)) in enumerate(IMAGES.items(), 100):
        content["images"].append({"id": id, "file_name": f"{name}.png", "height": height, "width": width})
        content["annotations"] += [{"image_id": id, "category_id": ids[box[4]], "bbox": box[:4]} for box in boxes]
    content["annotations"].append({"image_id": 102, "category_id": ids[0], "bbox": [0, 0, 60, 60], "iscrowd": 1})
    write(root / f"annotations/instances_{split}.json", json.dumps(content))


def voc(root, split):
    def entry(left, top, width, height, label, difficult=0):
        corners = {"xmin": left + 1, "ymin": top + 1, "xmax": left + width, "ymax": top + height}
        box = "".join(f"<{key}>{value}</{key}>" for key, value in corners.items())
        return f"<object><name>{NAMES[label]}</name><difficult>{difficult}</difficult><bndbox>{box}</bndbox></object>"

    save_images(root / "JPEGImages")
    write(root / f"ImageSets/Main/{split}.txt", "\n".join(IMAGES))
    for name, (_, boxes) in IMAGES.items():
        objects = "".join(entry(*box) for box in boxes or [(0, 0, 60, 60, 0, 1)])
        write(root / f"Annotations/{name}.xml", f"<annotation>{objects}</annotation>")


def yolo(root, split):
    save_images(root / "images" / split)
    write(root / "data.yaml", "names:\n" + "".join(f"  {number}: {name}\n" for number, name in enumerate(NAMES)))
    for name, ((h, w), boxes) in IMAGES.items():
        lines = [
            f"{k} {(x + dx / 2) / w:.6f} {(y + dy / 2) / h:.6f} {dx / w:.6f} {dy / h:.6f}\n"
            for x, y, dx, dy, k in boxes
        ]
        if lines:
            write(root / f"labels/{split}/{name}.txt", "".join(lines))


def written(layout, root):
    for split in ("train", "val"):
        layout(root, split)
    return root
