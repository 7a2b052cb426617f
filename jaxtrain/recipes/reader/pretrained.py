"""The encoder's tokenizer, architecture and pretrained weights.

A run stores the tokenizer and the architecture in its config as text, so that it does not need their source again.
"""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.data.text import read_json, read_text
from jaxtrain.errors import UsageError, import_extra
from jaxtrain.nn.backbones.bert import Architecture, bert_name
from jaxtrain.recipes.reader.questions import Corpus
from jaxtrain.trees import Tensors, Variables, leaves_under
from jaxtrain.weights.files import download_from_hub, read_tensors
from jaxtrain.weights.torch_layout import from_torch

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
_MAX_VOCABULARY_WORDS = 30_000
_VOCABULARY_QUESTIONS = 10_000  # A new vocabulary is counted on this many questions.
_ADVICE = "Pass a hub name, or a folder with config.json, tokenizer.json and model.safetensors."


def _import_tokenizers() -> Any:
    return import_extra("tokenizers", "reader", "The reader")


def _find_model_file(source: str, *names: str) -> Path:
    """Returns the first of the named files that a model's folder or hub repository has."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return download_from_hub(source, names, "model.pretrained", _ADVICE)
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise UsageError(f"model.pretrained={source} has no {names[0]}. {_ADVICE}")


def _build_word_tokenizer(corpus: Corpus) -> Any:
    """Builds a tokenizer of the corpus's most common words, for an encoder that is trained from scratch."""
    tokenizers = _import_tokenizers()
    pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    counts = Counter[str]()
    for question in corpus.questions[:_VOCABULARY_QUESTIONS]:
        texts = [question.text]
        for passage_id in question.passage_ids(1, training=True):
            passage = corpus.get_passage(passage_id)
            texts += [passage.title, passage.text]
        for text in texts:
            counts.update(word for word, _ in pre_tokenizer.pre_tokenize_str(text.lower()))
    words = [*_SPECIAL_TOKENS, *(word for word, _ in counts.most_common(_MAX_VOCABULARY_WORDS))]
    ids = {word: index for index, word in enumerate(words)}

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return tokenizer


def pack_tokenizer(source: str, load_training_corpus: Callable[[], Corpus]) -> str:
    """Returns the value of `model.tokenizer`: the source's tokenizer or else a new one, as compressed JSON."""
    if source:
        tokenizer_json = read_text(_find_model_file(source, "tokenizer.json"))
    else:
        tokenizer_json = _build_word_tokenizer(load_training_corpus()).to_str()
    return base64.b64encode(zlib.compress(tokenizer_json.encode())).decode()


@lru_cache(2)
def unpack_tokenizer(packed: str) -> Any:
    """Returns a tokenizer that neither truncates nor pads, and that reads a special token's spelling as plain text."""
    tokenizers = _import_tokenizers()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(zlib.decompress(base64.b64decode(packed)).decode())
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"Cannot read the model's tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def describe_architecture(model: ConfigDict, get_packed_tokenizer: Callable[[], str]) -> str:
    """Returns the value of `model.architecture`: the shape of the pretrained encoder or of `model.fresh`, as JSON."""
    if not model.pretrained:
        vocabulary_size = unpack_tokenizer(get_packed_tokenizer()).get_vocab_size()
        fresh = model.fresh
        architecture = Architecture(
            vocabulary_size, fresh.layers, fresh.width, fresh.heads, 4 * fresh.width, embedding_width=fresh.width
        )
        return json.dumps(architecture._asdict())
    file = _find_model_file(model.pretrained, "config.json")
    try:
        return json.dumps(Architecture.from_hub_config(read_json(file))._asdict())
    except (KeyError, AttributeError, UsageError) as error:
        raise UsageError(f"{file} is not of an encoder like BERT: {error}") from error


def parse_architecture(description: str) -> Architecture:
    return Architecture(**json.loads(description))


def load_pretrained_encoder(source: str, shapes: Variables) -> Variables:
    """Returns the encoder's variables from a hub name or a folder, or none if the source is empty."""
    if not source:
        return {}
    file = _find_model_file(source, "model.safetensors", "pytorch_model.bin")
    tensors = {f"transformer.{bert_name(name)}": tensor for name, tensor in read_tensors(file).items()}
    return from_torch(leaves_under(shapes, "params.transformer"), tensors, str(file))


def adapt_original_tensors(tensors: Tensors) -> Tensors:
    """Gives the encoder in an R2-D2 checkpoint BERT's tensor names, and drops its pooler and its id buffers."""
    adapted = {}
    for name, tensor in tensors.items():
        if name.startswith("transformer."):
            name = f"transformer.{bert_name(name.removeprefix('transformer.'))}"
        if ".pooler." not in name and not name.endswith("_ids"):
            adapted[name] = tensor
    return adapted
