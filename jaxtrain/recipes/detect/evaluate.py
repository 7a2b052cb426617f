"""Scoring a detector, or saved detections, on the held-out split."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import mode

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes.listing import list_split, shares_images, with_class_indices
from jaxtrain.data.boxes.precision import pycocotools
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore
from jaxtrain.recipes.detect import metrics
from jaxtrain.recipes.detect.inference import Detections, Detector
from jaxtrain.recipes.detect.pictures import SHOWN, contact_sheet
from jaxtrain.recipes.detect.results import from_rows, read_results
from jaxtrain.trees import Variables


class Evaluator:
    """The baseline finds the commonest class in every image, at that class's mean place."""

    def __init__(self, config: ConfigDict):
        self._config, self._detector = config, Detector(config)
        images = with_class_indices(list_split(config.data, config.data.split), config.data)
        if all(box.ignored for image in images for box in image.boxes):
            raise NothingToScore(f"The split {config.data.split!r} of {config.data.root} has no boxes.")
        self._images = [image.with_size() for image in images]
        self._trained_on = config.data.trained_on and shares_images(config.data, images)
        pycocotools("coco")  # A missing extra shows before training.

    def __call__(self, variables: Variables) -> Evaluation:
        own = ((place, self._images[place].read()) for place in multihost.share(range(len(self._images))))
        rows = [(place, np.column_stack(found).tolist()) for place, found in self._detector(variables, own)]
        found = list(map(from_rows, multihost.gather_in_order(rows)))
        result = self._rated(found)
        result.pictures["detections"] = contact_sheet(self._config, [x.read() for x in self._images[:SHOWN]], found)
        return result

    def score_file(self, path: Path) -> Evaluation:
        return self._rated(read_results(self._config.data, path, self._images))

    def _rated(self, found: Sequence[Detections]) -> Evaluation:
        (scores, per_class), data = self._scores(found), self._config.data
        rows = zip(data.classes, data.class_ids, per_class, strict=True)
        cases = [{"class": name, "id": id, "AP": value} for name, id, value in rows if value is not None]
        return Evaluation(
            scores, self._baseline, on_training_data=self._trained_on, cases=cases, badness=lambda case: -case["AP"]
        )

    def _scores(self, found: Sequence[Detections]) -> tuple[dict[str, float], list]:
        scores, per_class = metrics.coco_scores(self._images, found, len(self._config.data.classes))
        if self._config.test.metric == metrics.VOC_METRIC:
            scores[metrics.VOC_METRIC] = metrics.voc_score(self._images, found)
        return scores, per_class

    @cached_property
    def _baseline(self) -> float:
        label = mode(box.category for image in self._images for box in image.boxes)
        shares = [(x.corners() / x.extent)[[box.category == label for box in x.boxes]] for x in self._images]
        place = np.concatenate(shares).mean(0)
        scores, _ = self._scores([from_rows([[*place * image.extent, 1, label]]) for image in self._images])
        return scores[self._config.test.metric]
