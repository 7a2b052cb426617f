"""Tiny data sets in the published layouts."""

import json

import numpy as np

from jaxtrain.data.images import write_picture

CALIB = [[80.0, 0, 48, 4], [0, 80, 32, 0.2], [0, 0, 1, 0.005]]
# A camera at (100, 200, 1.5) that looks along the world's x.
TO_WORLD = [[0, 0, 1, 100], [-1, 0, 0, 200], [0, -1, 0, 1.5], [0, 0, 0, 1]]
MOT_ROWS = """\
1,1,10,10,20,30,1,1,1.0
1,2,50,10,20,30,1,1,0.1
1,3,70,20,20,30,0,7,1.0
2,1,12,10,20,30,1,1,1.0
2,4,50,20,20,30,1,8,1.0
2,5,70,20,20,30,1,3,1.0
7,1,-4.5,10,20,30,1,1,0.8
"""
KITTI_ROWS = """\
0 -1 DontCare -1 -1 -10 60 2 90 60 -1000 -1000 -1000 -10 -1 -1 -1
0 0 Car 0 0 -1.3 10 20 40 50 1.5 1.6 3.9 -2.9 1.1 10 -1.58
0 1 Van 0 0 0.3 40 20 60 50 2 1.9 5 0.5 1.5 20 0.3
5 0 Car 0 1 -1.3 12 20 42 50 1.5 1.6 3.9 -2.6 1.1 10 -1.55
5 2 Tram 0 0 0 1 1 9 9 3 3 20 -20 1 40 0
5 3 Pedestrian 0 0 2.5 50 10 60 50 1.8 0.6 0.8 0.4 0.8 5 2.58
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def save_images(folder, names):
    for name in names:
        write_picture(folder / name, np.full((64, 96, 3), 128, np.uint8))


def mot(root, rows=MOT_ROWS, name="walk"):
    """Frame 3 has no objects, and 4 to 6 do not exist."""
    save_images(root / "train" / name / "img1", [f"{number:06d}.jpg" for number in (1, 2, 3, 7)])
    write(root / "train" / name / "gt" / "gt.txt", rows)
    write(root / "train" / name / "det" / "det.txt", "1,-1,10,10,20,30,0.9\n1,-1,40,10,20,30,0.9\n")
    return root


def kitti(root, rows=KITTI_ROWS, keys=("P2:", "R_rect"), archives=("", "", "")):
    images, labels, cameras = (root / archive / "training" for archive in archives)
    save_images(images / "image_02" / "0000", ["000000.png", "000005.png"])
    write(labels / "label_02" / "0000.txt", rows)
    if keys:
        write(
            cameras / "calib" / "0000.txt",
            f"{keys[0]} {' '.join(map(str, np.ravel(CALIB)))}\n{keys[1]} 1 0 0 0 1 0 0 0 1\n",
        )
    return root


def crowdhuman(root):
    save_images(root / "Images", ["1,a.jpg", "2,b.jpg"])
    boxes = [{"tag": "person", "fbox": [-5, 5, 30, 50], "extra": {}}, {"tag": "mask", "fbox": [50, 5, 30, 50]}]
    lines = json.dumps({"ID": "1,a", "gtboxes": boxes}), json.dumps({"ID": "2,b", "gtboxes": []})
    for split in ("train", "val"):
        write(root / f"annotation_{split}.odgt", "\n".join(lines) + "\n")
    return root


def pose(root):
    joints = [[12 + joint, 10 + 2 * joint, 2 * (joint != 3)] for joint in range(17)]
    person = {
        "image_id": 9,
        "category_id": 1,
        "bbox": [10, 8, 24, 40],
        "area": 600,
        "keypoints": np.ravel(joints).tolist(),
    }
    content = {"images": [{"id": 9, "file_name": "9.jpg"}], "categories": [{"id": 1, "name": "person"}]}
    for split in ("train", "val"):
        save_images(root / f"{split}2017", ["9.jpg"])
        write(root / "annotations" / f"person_keypoints_{split}2017.json", content | {"annotations": [person]})
    return root


def nuscenes(root):
    """As CenterFusion's converter writes it: two samples from two cameras. Only the first camera sees anything."""
    points, images, annotations = np.zeros((18, 1)), [], []
    points[[0, 1, 2, 8, 9], 0] = 0, 1.5, 10, 3, 4
    for id, (frame, sensor) in enumerate([(1, 1), (1, 2), (2, 1), (2, 2)], 1):
        image = {"id": id, "file_name": f"samples/{id}.jpg", "video_id": 1, "frame_id": frame, "sensor_id": sensor}
        images.append(
            image | {"calib": CALIB, "sample_token": f"t{frame}", "trans_matrix": TO_WORLD, "radar_pc": points.tolist()}
        )
        solid = {"dim": [1.5, 2, 4], "location": [0, 1.5, 10], "depth": 10, "rotation_y": 0, "alpha": 0}
        solid |= {"amodel_center": [48, 38], "attributes": 6, "velocity": [9, 9, 0], "velocity_cam": [3, 0, 4, 0]}
        boxes = [(1, [30, 30, 36, 16]), (2, [70, 30, 20, 16])] * (sensor == 1)
        annotations += [
            solid | {"image_id": id, "category_id": kind, "track_id": kind, "bbox": box} for kind, box in boxes
        ]
    save_images(root / "v1.0-trainval", [image["file_name"] for image in images])
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "barrier"}]
    for split in ("train", "val"):
        write(
            root / "annotations_3sweeps" / f"{split}.json",
            {"images": images, "annotations": annotations, "categories": categories},
        )
    return root
