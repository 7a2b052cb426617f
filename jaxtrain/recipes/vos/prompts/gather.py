"""All the prompts of one `predict` command."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.masks import MaskReader
from jaxtrain.engine.task import PromptFlags
from jaxtrain.recipes.vos.clip import Clip
from jaxtrain.recipes.vos.prompts.files import file_prompts
from jaxtrain.recipes.vos.prompts.flags import absent_prompts, box_and_point_prompts
from jaxtrain.recipes.vos.prompts.masks import mask_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt, merge_prompts


def gather_prompts(mask: Path | None, flags: PromptFlags, clip: Clip, mask_settings: ConfigDict) -> list[Prompt]:
    """Returns checked prompts in the order of their frames, with one for each object and frame."""
    reader = MaskReader(mask_settings.white, mask_settings.threshold)
    prompts = mask_prompts(mask, clip, reader) if mask else []
    prompts += file_prompts(flags.file, clip, reader, {prompt.id for prompt in prompts}) if flags.file else []
    prompts += box_and_point_prompts(flags.boxes, flags.points, clip, {prompt.id for prompt in prompts})
    return merge_prompts([*prompts, *absent_prompts(flags.absent, clip)], clip)
