"""A model family that follows flat colours, and a clip for it, so that the right labels are known."""

import numpy as np
from PIL import Image

import jaxtrain
from jaxtrain.data.playback import Playback
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.recipes.vos.family import Family, Proposal

COLOURS = np.array([(0, 0, 0), (250, 0, 0), (0, 0, 250)], np.uint8)
SETTINGS = ["--config=vos:smoke", f"--config.model.family={__file__}:colour_family"]


class ColourTracker:
    """Follows the colour under each object's first click or mask. The further off a pixel is, the less sure it is."""

    def __init__(self, variables, setup):
        self.colours = {}

    def track(self, frame, prompts):
        for number in prompts.masked if prompts else ():
            self.colours[number] = frame[prompts.mask == number].mean(0)
        for number, [(x, y, _), *_] in prompts.points.items() if prompts else ():
            self.colours[number] = frame[int(y), int(x)].astype(float)
        self.distances = {number: abs(frame - colour).max(-1) for number, colour in sorted(self.colours.items())}
        labels = np.zeros(frame.shape[:2], np.uint8)
        for number, distance in self.distances.items():
            if not (prompts and number in prompts.absent):
                labels[distance < 100] = number
        return labels

    def probabilities(self):
        objects = (1 - np.array(list(self.distances.values())) / 200).clip(0)
        return np.concatenate([1 - objects.max(0, keepdims=True), objects])


def propose_colours(variables, frame):
    regions = [abs(frame - colour.astype(float)).max(-1) < 100 for colour in COLOURS]
    return [Proposal(np.where(region, np.float32(9), np.float32(-9)), 0.9) for region in regions]


def colour_family(config):
    return Family(
        init=lambda key: {"params": {}},
        objectives={},
        clips=list,
        start_video=ColourTracker,
        takes_points=config.test.flip is False,
        propose_objects=propose_colours,
        pretrained=jaxtrain.PublishedWeights("colours", dict),
    )


def truth(time):
    labels = np.zeros((32, 64), np.uint8)
    labels[2:12, 4 * time : 4 * time + 10] = 1
    labels[18:30, 50 - 2 * time : 60 - 2 * time] = 2
    return labels


def clip_frames():
    return [COLOURS[truth(time)] for time in range(6)]


def write_clip(path, frames=None):
    """Writes a video file if the path has a suffix, and otherwise a folder of frames."""
    frames = frames or clip_frames()
    (path.parent if path.suffix else path).mkdir(parents=True, exist_ok=True)
    if path.suffix:
        with VideoWriter(path, Playback(), faithful=True) as video:
            for frame in frames:
                video.write(frame)
    else:
        for time, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"{time:05d}.png")
