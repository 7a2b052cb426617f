"""Transcribes a file, a folder or a split."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.text import write_json_lines
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.speech.audio import AUDIO_SUFFIXES, list_audio_files, read_duration
from jaxtrain.recipes.speech.corpus import Utterance, list_split
from jaxtrain.recipes.speech.inference import Stream, Transcriber, can_stream
from jaxtrain.trees import Variables

TRANSCRIPTS_FILE = "transcripts.jsonl"
_STREAM_CHUNK_SECONDS = 10


def predict(config: ConfigDict, transcriber: Transcriber, variables: Variables, request: Request) -> None:
    """Writes `transcripts.jsonl` for `--input`, or else for `data.split`. A single transcript is also printed."""
    request.refuse_mask()
    request.destination.require_free([TRANSCRIPTS_FILE])
    utterances = _list_recordings(request.input) if request.input else list_split(config.data, config.data.split)
    max_seconds = config.data.max_seconds
    too_long = [utterance for utterance in utterances if utterance.seconds > max_seconds]
    if too_long and not can_stream(transcriber.settings):
        raise UsageError(
            f"{too_long[0].where} lasts longer than data.max_seconds={max_seconds}, and this model must hear all of a "
            "recording at once. Raise the limit, or cut the recording."
        )

    outputs = _run_network(transcriber, variables, utterances, max_seconds)
    lines = {}
    for index, log_probabilities in tqdm(outputs, total=len(utterances), unit="file", disable=None):
        text, cost = transcriber.decode(log_probabilities)
        lines[index] = {"audio": utterances[index].name, "text": text, "cost": round(cost, 4)}
    write_json_lines(request.output / TRANSCRIPTS_FILE, [lines[index] for index in range(len(utterances))])
    if len(lines) == 1:
        print(lines[0]["text"])


def _run_network(
    transcriber: Transcriber, variables: Variables, utterances: list[Utterance], max_seconds: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each utterance's index and log-probabilities (T, classes). Those beyond `max_seconds` are streamed."""
    rate = transcriber.settings.features.rate
    short_recordings = (
        (index, utterance.read(rate)) for index, utterance in enumerate(utterances) if utterance.seconds <= max_seconds
    )
    yield from transcriber.log_probabilities(variables, short_recordings)
    for index, utterance in enumerate(utterances):
        if utterance.seconds > max_seconds:
            stream = Stream(transcriber, variables)
            yield index, _push_in_chunks(stream, utterance.read(rate), _STREAM_CHUNK_SECONDS * rate)


def _push_in_chunks(stream: Stream, samples: np.ndarray, chunk_size: int) -> np.ndarray:
    outputs = []
    for start in range(0, len(samples), chunk_size):
        end = start + chunk_size
        outputs.append(stream.push(samples[start:end], last=end >= len(samples)))
    return np.vstack(outputs)


def _list_recordings(source: Path) -> list[Utterance]:
    """Returns one audio file, or those of a folder, as utterances without a text."""
    folder = source if source.is_dir() else source.parent
    files = list_audio_files(source) if source.is_dir() else [source]
    if not files:
        raise UsageError(f"{source} holds no audio files ({', '.join(AUDIO_SUFFIXES)}).")
    return [Utterance(str(file), file.relative_to(folder).as_posix(), file, "", read_duration(file)) for file in files]
