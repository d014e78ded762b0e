"""A Hugging Face tokenizer together with the special tokens that CALM relies on."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from calm_jax.errors import InputError
from calm_jax.paths import Path, PathLike, as_path, is_file
from calm_jax.storage import read_json, write_atomically

FILE_NAME, CONFIG_NAME = "tokenizer.json", "tokenizer_config.json"

# Looked for when no config names the token. The first is added if the vocabulary has none.
_USUAL_NAMES = {
    "eos": ("<eos>", "<|end_of_text|>", "<|endoftext|>", "</s>", "[EOS]", "[SEP]"),
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
}


class Tokenizer:
    """Text to ids and back. Text that spells a special token stays ordinary text.

    Attributes:
        prefix: The ids that start every document and prompt: BOS, if the tokenizer adds one.
        eos: The id that ends a document.
        pad: The id that fills blocks. It always differs from `eos` and BOS.
    """

    def __init__(
        self, inner: tokenizers.Tokenizer, *, eos: str | None = None, pad: str | None = None
    ) -> None:
        self._inner = inner
        inner.no_padding()
        inner.no_truncation()
        probe = inner.encode("a")
        self.prefix: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        self.eos = self._special("eos", eos, taken=[])
        self.pad = self._special("pad", pad, taken=[self.eos, *self.prefix])
        inner.encode_special_tokens = True

    def _special(self, role: str, named: str | None, taken: list[int]) -> int:
        names = [named, *_USUAL_NAMES[role]] if named else _USUAL_NAMES[role]
        ids = [self._inner.token_to_id(name) for name in names]
        if found := [id_ for id_ in ids if id_ is not None and id_ not in taken]:
            return found[0]
        new = next(name for name in _USUAL_NAMES[role] if self._inner.token_to_id(name) is None)
        self._inner.add_special_tokens([new])
        return self._inner.get_vocab()[new]

    @classmethod
    def open(cls, source: PathLike) -> Self:
        """From a `tokenizer.json`, a folder that holds one, or a model's name on Hugging Face."""
        path = as_path(source)
        if not path.exists():
            path = _download(str(source))
        file = path / FILE_NAME if path.is_dir() else path
        try:
            inner = tokenizers.Tokenizer.from_str(file.read_text())
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"Cannot read the tokenizer {file}: {error}") from None
        return cls(inner, **_named_specials(file.parent, inner))

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE, which encodes any text without loss."""
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        # The autoencoder's dropout turns tokens into id 0, so a real token there is hard to decode.
        specials = ["<mask>", "<bos>", "<eos>", "[PAD]"]
        if vocab_size < len(alphabet) + len(specials):
            raise InputError(
                f"--vocab-size must be at least {len(alphabet) + len(specials)}, for every byte "
                f"and the special tokens, not {vocab_size}."
            )
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        inner.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 1)]
        )
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=specials,
            initial_alphabet=alphabet,
            show_progress=False,
        )
        inner.train_from_iterator(texts, trainer)
        return cls(inner)

    def save(self, folder: Path) -> None:
        names = {
            f"{role}_token": self._inner.id_to_token(getattr(self, role)) for role in _USUAL_NAMES
        }
        write_atomically(folder / FILE_NAME, self._inner.to_str())
        write_atomically(folder / CONFIG_NAME, json.dumps(names))

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._inner.get_vocab().values()) + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        meaning = sorted(self._inner.get_vocab().items()), self.prefix, self.eos, self.pad
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:12]

    def require_same(self, other: "Tokenizer", ours: str, theirs: str) -> None:
        if self.fingerprint != other.fingerprint:
            raise InputError(
                f"{ours} has the tokenizer {self.fingerprint} ({self.vocab_size} entries) and "
                f"{theirs} has {other.fingerprint} ({other.vocab_size} entries). "
                f"Prepare the text with --tokenizer {ours}."
            )

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt: `prefix`, then the text's own."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"The prompt {text[:40]!a} is not valid UTF-8.") from None
        return self.prefix + self.encode_pieces([text])[0]

    def encode_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text and nothing more, on every core."""
        return [e.ids for e in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        return self._inner.decode(list(ids))


def _named_specials(folder: Path, inner: tokenizers.Tokenizer) -> dict[str, str]:
    """EOS and the pad token, as the files beside a tokenizer name them."""
    settings: dict[str, Any] = {}
    for name in "config.json", "special_tokens_map.json", CONFIG_NAME:
        if is_file(folder / name):
            settings |= read_json(folder / name)
    names = {}
    for role in _USUAL_NAMES:
        token, id_ = settings.get(f"{role}_token"), settings.get(f"{role}_token_id")
        if token:
            names[role] = token["content"] if isinstance(token, dict) else token
        elif isinstance(id_, int) and id_ >= 0:
            names[role] = inner.id_to_token(id_)
    return names


def _download(name: str) -> Path:
    import huggingface_hub  # slow to import, and rarely needed

    if name.count("/") > 1 or name.endswith(".json") or name.startswith((".", "/", "~")):
        raise InputError(f"There is no tokenizer at {name}.")
    try:
        files = [FILE_NAME, CONFIG_NAME, "special_tokens_map.json"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # its errors share no base class
        raise InputError(
            f"The tokenizer {name} is not a local path, and Hugging Face does not give it: {error}"
        ) from None
