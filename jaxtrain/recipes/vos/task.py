"""Video object segmentation as a `Task`: the data, the scores and the commands around any model family."""

from functools import partial

from ml_collections import ConfigDict

from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.page import MarkRamps
from jaxtrain.engine.task import ScoringKey, Task, Teacher
from jaxtrain.errors import require_choice
from jaxtrain.recipes.vos.data.catalogue import pack
from jaxtrain.recipes.vos.data.checks import check_data
from jaxtrain.recipes.vos.data.clips import ClipSettings
from jaxtrain.recipes.vos.data.datasets import training_sets
from jaxtrain.recipes.vos.data.source import ClipSource
from jaxtrain.recipes.vos.evaluate import Evaluator
from jaxtrain.recipes.vos.families import load_family
from jaxtrain.recipes.vos.labelling.command import label
from jaxtrain.recipes.vos.pictures import draw_clips, training_clip
from jaxtrain.recipes.vos.predict import predict
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.recipes.vos.writers import FORMATS

_MAY_CHANGE_ON_RESUME = (
    "data.cached_*",
    "label.*",
    "predict.*",
    "prompter.*",
    *map(ScoringKey, ("data.test_set", "data.youtube.all_frames", "data.masks.threshold", "data.generated.test")),
)


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    check_data(config)
    for name in config.predict.formats or [""]:
        require_choice("entry of predict.formats", name, FORMATS)
    family = load_family(config)
    make_tracker = partial(Tracker, config, family=family)
    clips = family.clips or partial(
        ClipSource, settings=ClipSettings.from_config(config.data), max_objects=config.model.max_objects
    )
    return Task(
        init=family.init,
        objectives=family.objectives,
        source=lambda: clips(training_sets(config.data)),
        phase=family.phase,
        hooks=lambda: [MarkRamps(family.ramps)],
        pretrained=family.pretrained,
        optional_tensors=family.optional_tensors,
        adapt_tensors=family.adapt_tensors,
        evaluator=partial(Evaluator, config.data, make_tracker),
        metric="J&F",
        pictures=partial(training_clip, make_tracker),
        predict=Teacher(partial(predict, config, make_tracker), partial(label, config, make_tracker)),
        preview=draw_clips,
        programs=family.programs,
        score=lambda folder: Evaluator(config.data, make_tracker).score_files(folder),
        pack=partial(pack, config.data),
        may_change_on_resume=(*_MAY_CHANGE_ON_RESUME, *family.may_change_on_resume),
        memory_settings=family.memory_settings,
    )
