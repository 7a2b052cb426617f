"""Going through a folder of footage."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxtrain.data.clip import Clip, open_clip
from jaxtrain.data.images import list_folders, list_frames
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import PromptFlags, Request
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.recipes.vos.data.layouts import folders
from jaxtrain.recipes.vos.labelling.folder import LabelledFolder
from jaxtrain.recipes.vos.labelling.settings import LabelSettings
from jaxtrain.recipes.vos.labelling.teacher import label_video
from jaxtrain.recipes.vos.prompts.gather import gather_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.storage.run_folder import strict_json
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)


class _Footage(NamedTuple):
    path: Path  # A video file or a folder of frames.
    masks: Path | None
    flags: PromptFlags

    def open(self, mask_settings: ConfigDict) -> tuple[Clip, list[Prompt]]:
        clip = open_clip(self.path, self.masks)
        return clip, gather_prompts(self.masks, self.flags, clip, mask_settings)


def label(
    config: ConfigDict, make_tracker: Callable[..., Tracker], variables: Variables, request: Request, teacher: str
) -> None:
    """Labels each video that is neither finished nor being labelled by another process."""
    settings = LabelSettings.from_config(config)
    footage = _list_footage(request)
    if request.input and request.input.is_dir():
        request.destination.refuse_inside(request.input)
    folder = LabelledFolder(request.output)
    method = {"model_labelled": True, "teacher": teacher, "model": config.model.to_dict(), "settings": asdict(settings)}
    _report_finished(folder, [name for name in footage if folder.is_finished(name)], method)
    names = [name for name in multihost.local_share(list(footage)) if not folder.is_finished(name)]
    for name in names:  # A mistake in any video's prompts shows before the first is tracked.
        footage[name].open(config.data.masks)

    tracker = make_tracker(variables)
    for number, name in enumerate(names, 1):
        with folder.claim(name) as draft:
            if draft is None:
                continue
            clip, prompts = footage[name].open(config.data.masks)
            objects = label_video(tracker, clip, prompts, settings, draft)
            prompted_frames = list(dict.fromkeys(clip.name(prompt.time) for prompt in prompts))
            folder.finish(name, draft, method | {"prompted_frames": prompted_frames, "objects": objects})
        folder.write_page()
        _report_video(f"{name} ({number} of {len(names)})", objects)
    folder.write_page()
    log.info("Check the masks in %s, and train with --config.data.root=%s.", folder.page, folder.path)


def _list_footage(request: Request) -> dict[str, _Footage]:
    """Returns the videos by name. Without prompts on the command line, each video's lie beside it."""
    source = request.input
    if source is None or not source.exists():
        raise UsageError(f"--input={source} does not exist.")
    has_flags = request.mask or any(request.prompts)
    if source.is_dir() and (videos := _find_videos(source)):
        if has_flags:
            raise UsageError(f"--input={source} is a folder of videos. Put each one's prompts beside it instead.")
        return videos
    if source.is_dir() and not list_frames(source):
        raise UsageError(f"--input={source} holds no video files and no folders of frames.")
    source = source.resolve() if source.name in ("", "..") else source
    name = source.name if source.is_dir() else source.stem
    return {
        name: _Footage(source, request.mask, request.prompts) if has_flags else _beside(source.parent, name, source)
    }


def _find_videos(root: Path) -> dict[str, _Footage]:
    videos = {name: _beside(root, name, file) for name, (file, _) in folders.find_video_files(root).items()}
    if paired := folders.find_video_folders(root):
        for name, (frames, masks) in paired.items():
            if list_frames(frames):
                videos[name] = _beside(root, name, frames)._replace(masks=masks if list_frames(masks) else None)
        return videos
    for parent in folders.footage_folders(root):
        for folder in list_folders(parent):
            if folder.name not in videos and folder.name.lower() not in folders.MASK_FOLDERS and list_frames(folder):
                videos[folder.name] = _beside(root, folder.name, folder)
    return videos


def _beside(root: Path, name: str, video: Path) -> _Footage:
    """Returns a video with the masks and the prompt file that are named after it."""
    prompt_file = root / f"{name}.json"
    masks = folders.find_masks_beside(root, name, own_folder=video.is_file())
    return _Footage(video, masks, PromptFlags(file=prompt_file if prompt_file.is_file() else None))


def _report_finished(folder: LabelledFolder, names: list[str], method: dict[str, Any]) -> None:
    if names:
        log.info("%d videos are already labelled, and stay as they are.", len(names))
    current = strict_json(method)
    records = {name: folder.record(name) for name in names}
    differing = [name for name in names if strict_json({key: records[name].get(key) for key in method}) != current]
    if differing:
        log.warning(
            "These were labelled by another teacher or with other settings: %s. To label a video again, delete its "
            "folders in frames/ and masks/.",
            join_first_few(differing),
        )


def _report_video(title: str, objects: list[dict[str, Any]]) -> None:
    kept = [row for row in objects if not row["dropped"]]
    if not kept:
        log.warning("%s is left out: the teacher found no object that it could follow. Give it a prompt.", title)
        return
    log.info("%s: %d objects kept, %d dropped as doubtful.", title, len(kept), len(objects) - len(kept))
    if doubtful := [str(row["id"]) for row in kept if row["doubtful"]]:
        log.warning("%s: the teacher is unsure of your objects %s. Check their masks.", title, ", ".join(doubtful))
