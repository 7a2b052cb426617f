"""Transcribing a file, a folder or a split."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.images import list_pictures
from jaxtrain.data.text import write_lines
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.speech import audio
from jaxtrain.recipes.speech.corpus import Utterance, list_split
from jaxtrain.recipes.speech.evaluate import FILE
from jaxtrain.recipes.speech.inference import Listener, Stream, can_stream
from jaxtrain.trees import Variables

_PIECE_SECONDS = 10


def predict(config: ConfigDict, listener: Listener, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    request.destination.require_free([FILE])
    utterances = _recordings(request.input) if request.input else list_split(config.data, config.data.split)
    long = [place for place, utterance in enumerate(utterances) if utterance.seconds > config.data.max_seconds]
    if long and not can_stream(config):
        raise UsageError(
            f"{utterances[long[0]].where} lasts longer than data.max_seconds={config.data.max_seconds}, and this model "
            "must hear all of a recording at once. Raise the limit, or cut the recording."
        )

    def found() -> Iterator[tuple[int, np.ndarray]]:
        rate = config.features.rate
        yield from listener(
            variables, ((x, utterances[x].read(rate)) for x in sorted({*range(len(utterances))} - {*long}))
        )
        for place in long:
            stream, samples, piece = Stream(listener, variables), utterances[place].read(rate), _PIECE_SECONDS * rate
            firsts = range(0, len(samples), piece)
            yield place, np.vstack([stream.push(samples[x : x + piece], last=x == firsts[-1]) for x in firsts])

    heard = {
        place: listener.transcript(x) for place, x in tqdm(found(), total=len(utterances), unit="file", disable=None)
    }
    lines = [{"audio": x.name, "text": heard[n][0], "cost": round(heard[n][1], 4)} for n, x in enumerate(utterances)]
    write_lines(request.output / FILE, lines)
    if len(lines) == 1:
        print(lines[0]["text"])


def _recordings(source: Path) -> list[Utterance]:
    folder, files = (source, list_pictures(source, audio.SUFFIXES)) if source.is_dir() else (source.parent, [source])
    if not files:
        raise UsageError(f"{source} holds no audio files ({', '.join(audio.SUFFIXES)}).")
    return [Utterance(str(x), x.relative_to(folder).as_posix(), x, "", audio.seconds(x)) for x in files]
