"""All the prompts of one `predict` command."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.clip import Clip
from jaxtrain.data.masks import MaskReader
from jaxtrain.data.playback import explain_pixel_aspect
from jaxtrain.engine.task import PromptFlags
from jaxtrain.recipes.vos.prompts.files import file_prompts
from jaxtrain.recipes.vos.prompts.flags import absent_prompts, box_and_point_prompts
from jaxtrain.recipes.vos.prompts.masks import mask_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt, merge_prompts

log = logging.getLogger(__name__)


def gather_prompts(mask: Path | None, flags: PromptFlags, clip: Clip, mask_settings: ConfigDict) -> list[Prompt]:
    """Returns checked prompts in the order of their frames, with one for each object and frame."""
    reader = MaskReader(mask_settings.white, mask_settings.threshold, pixel_aspect=clip.pixel_aspect)
    prompts = mask_prompts(mask, clip, reader) if mask else []
    prompts += file_prompts(flags.file, clip, reader, {prompt.id for prompt in prompts}) if flags.file else []
    prompts += box_and_point_prompts(flags.boxes, flags.points, clip, {prompt.id for prompt in prompts})
    if (flags.boxes or flags.points) and (aspect := explain_pixel_aspect(clip.size, clip.pixel_aspect)):
        log.warning("Clicks and boxes count the pixels that %s stores.%s", clip.path, aspect)
    return merge_prompts([*prompts, *absent_prompts(flags.absent, clip)], clip)
