"""From users' text to token shards.

The sources are grouped into parts. Each part is streamed into its own shards and then marked as
done, so that workers can share the parts and an interrupted one loses only the part in hand.
"""

import collections
import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from calm_jax._store.digests import json_digest
from calm_jax._store.locks import exclusive
from calm_jax._store.manifests import file_sums
from calm_jax._store.storage import (
    make_folder,
    names_in,
    read_json,
    require_empty,
    write_atomically,
)
from calm_jax._util.paths import Path, PathLike, absolute, as_path, is_file, several
from calm_jax._util.progress import progress
from calm_jax._util.results import LooseResult
from calm_jax.data.shards import MANIFEST, SPLITS, ShardWriter, merge_splits, token_dtype
from calm_jax.data.tokenize import MIXED_KINDS, tokenize
from calm_jax.errors import InputError
from calm_jax.text.readers import Piece, Reader
from calm_jax.text.sources import Source, find_sources, identity, size_and_version
from calm_jax.text.tokenizer import Tokenizer

TOKENIZER_SAMPLE = 2**26  # characters from the start of the corpus
HOLD_OUT_EVERY, HOLD_OUT_TOKENS = 20, 2**20
PART_BYTES = 2**28  # of input; a file is never divided
_MARKS = ".parts"


class _Part(NamedTuple):
    number: int
    split: str
    sources: list[Source]
    holds_out: bool
    request: str  # a digest of its sources and of how they are read


def prepare(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    valid: PathLike | Sequence[PathLike] = (),
    hold_out: bool = True,
    tokenizer: Tokenizer | PathLike | None = None,
    vocab_size: int = 2048,
    max_tokens: int | None = None,
    shard: tuple[int, int] = (0, 1),
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    chat: bool = False,
    encoding: str = "utf-8",
    skip_broken: bool = False,
) -> LooseResult:
    """Turns text into token shards, as `calm prepare` does. Asking for the same again does nothing.

    Args:
        inputs: Files, folders, globs, "tfds:NAME", or `hf:OWNER/NAME[/CONFIG][:SPLIT]`, which is
            streamed.
        out: The folder to write.
        valid: Validation text.
        hold_out: Without `valid`, whether every 20th document goes to validation, until that has a
            million tokens.
        tokenizer: One to use, or its file, folder or name. By default one is trained.
        vocab_size: Of a tokenizer that is trained.
        max_tokens: Stops at the end of the document that reaches so many training tokens.
        shard: (i, n) for worker i of n, which all write to one `out`.
        text_field: The field or column with the text. By default "text" or "content".
        prompt_field: That of a pair's prompt.
        completion_field: That of a pair's completion.
        chat: Whether each prompt goes into the chat template.
        encoding: Of the text files.
        skip_broken: Whether to skip and count the records that cannot be read.

    Returns:
        The counts of `documents` and `tokens`, the `vocab_size` and the `path`.

    Example:
        ```python
        calm_jax.prepare("corpus.jsonl.gz", "data/mine")
        tokenizer = calm_jax.Tokenizer.open("data/mine")
        ```
    """
    folder, (worker, workers) = as_path(out), shard
    reader = Reader(text_field, encoding, skip_broken, prompt_field, completion_field, chat)
    if not 0 <= worker < workers or (max_tokens is not None and max_tokens < 1):
        raise InputError("`shard` counts workers from 0, and `max_tokens` starts at 1.")
    if workers > 1 and tokenizer is None:
        raise InputError("Workers must share one tokenizer: give `shard` a `tokenizer`.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.open(tokenizer)
    limit = (max_tokens, workers) if max_tokens else ()  # each worker reads its share
    parts = _plan(several(inputs), several(valid), folder, reader, hold_out, limit)
    request = _digest(
        [p.request for p in parts], tokenizer.fingerprint if tokenizer else vocab_size
    )
    with exclusive(folder, f".lock-{worker}"):
        if not MANIFEST.is_in(folder):
            if not (folder / _MARKS).exists():
                require_empty(folder, "prepared data")
            make_folder(folder / _MARKS)
            write_atomically(folder / _MARKS / "started", "")
            tokenizer = tokenizer or _train_tokenizer(parts, reader, vocab_size)
            left = max_tokens / workers if max_tokens else math.inf
            for part in parts[worker::workers]:
                if (mark := _finished(folder, part, tokenizer)) is None:
                    room = left if part.split == "train" else math.inf
                    mark = _write_part(folder, part, tokenizer, dataclasses.replace(reader), room)
                left -= mark["train"]["tokens"]
            marks = [mark for part in parts if (mark := _finished(folder, part, tokenizer))]
            manifest = _assemble(marks, tokenizer, request)
            if len(marks) == len(parts):
                _publish(folder, manifest, tokenizer)
            elif not MANIFEST.is_in(folder):  # or else another worker has just removed the marks
                return _summary(folder, manifest, parts_left=len(parts) - len(marks))
        with contextlib.suppress(OSError):  # likewise
            (folder / _MARKS).rmtree()
    manifest = MANIFEST.read(folder)
    if manifest["request"] != request:
        raise InputError(
            f"{folder} holds data prepared from other files or with other options. "
            "Choose another `out`, or delete it."
        )
    return _summary(folder, manifest, parts_left=0)


def _digest(*facts: Any) -> str:
    return json_digest(facts)


def _plan(
    inputs: Sequence[PathLike],
    valid: Sequence[PathLike],
    out: Path,
    reader: Reader,
    hold_out: bool,
    limit: tuple[int, ...],
) -> list[_Part]:
    valid_sources = find_sources(valid, held_out=True)
    elsewhere, inside = set(map(identity, valid_sources)), f"{absolute(out)}/"
    train_sources = [
        source
        for source in find_sources(inputs)
        if (name := identity(source)) not in elsewhere and not name.startswith(inside)
    ]
    if not train_sources:
        raise InputError("No file is left for training: each is under `valid` or inside `out`.")
    options = [getattr(reader, f.name) for f in dataclasses.fields(reader) if f.init]
    parts: list[_Part] = []
    for split, sources in zip(SPLITS, (train_sources, valid_sources), strict=True):
        for group, stamps in _groups(sources):
            holds_out = hold_out and not valid_sources and not parts
            request = _digest(split, stamps, options, holds_out, *limit)
            parts.append(_Part(len(parts), split, group, holds_out, request))
    return parts


def _groups(sources: list[Source]) -> Iterator[tuple[list[Source], list[Any]]]:
    group, stamps, total = [], [], 0
    for source in sources:
        size, version = size_and_version(source)
        group.append(source)
        stamps.append((identity(source), size, version))
        if (total := total + size) >= PART_BYTES:
            yield group, stamps
            group, stamps, total = [], [], 0
    if group:
        yield group, stamps


def _train_tokenizer(parts: list[_Part], reader: Reader, vocab_size: int) -> Tokenizer:
    def sample(pieces: Iterable[Piece]) -> Iterator[str]:
        characters = 0
        for piece in pieces:
            yield from filter(None, [piece.prompt, piece.text])
            characters += len(piece.prompt or "") + len(piece.text)
            if characters >= TOKENIZER_SAMPLE:
                return

    sources = (source for part in parts if part.split == "train" for source in part.sources)
    return Tokenizer.train(sample(dataclasses.replace(reader).pieces(sources)), vocab_size)


def _finished(out: Path, part: _Part, tokenizer: Tokenizer) -> dict[str, Any] | None:
    path = out / _MARKS / f"{part.number}.json"
    try:
        mark = read_json(path)
    except FileNotFoundError:
        return None
    return mark if mark.get("request") == [part.request, tokenizer.fingerprint] else None


def _write_part(
    out: Path, part: _Part, tokenizer: Tokenizer, reader: Reader, room: float
) -> dict[str, Any]:
    """Up to the document that fills the `room` for training tokens."""
    mark = out / _MARKS / f"{part.number}.json"
    with contextlib.ExitStack() as stack:
        stack.enter_context(exclusive(out, f"{_MARKS}/{part.number}.lock"))
        if is_file(mark):  # from other sources, and about to lose its shards
            mark.unlink()
        writers = {
            s: stack.enter_context(ShardWriter(out, f"{s}-{part.number:05}")) for s in SPLITS
        }
        advance = stack.enter_context(progress(f"Tokens in part {part.number}", None))
        train, valid = writers.values()
        pairs = 0
        pieces = reader.pieces(part.sources if room > 0 else ())
        for piece, tokens in tokenize(pieces, tokenizer, reader.chat):
            if piece.starts_document:
                pairs += piece.prompt is not None
                its_turn = (train.documents + valid.documents + 1) % HOLD_OUT_EVERY == 0
                held = part.holds_out and its_turn and valid.tokens < HOLD_OUT_TOKENS
                writer = valid if held else writers[part.split]
            writer.write(tokens, ends_document=piece.ends_document)
            advance(len(tokens))
            if piece.ends_document and train.tokens >= room:
                break
    splits = {name: writer.describe() for name, writer in writers.items()}
    request = [part.request, tokenizer.fingerprint]
    counts = {"skipped": reader.skipped, "pairs": pairs}
    write_atomically(mark, json.dumps(content := {"request": request, **counts, **splits}))
    return content


def _assemble(marks: list[dict[str, Any]], tokenizer: Tokenizer, request: str) -> dict[str, Any]:
    skipped = sum((collections.Counter(mark["skipped"]) for mark in marks), collections.Counter())
    return {
        "vocab_size": tokenizer.vocab_size,
        "dtype": token_dtype(tokenizer).str,
        "request": request,
        "skipped": dict(skipped),
        "pairs": sum(mark["pairs"] for mark in marks),
        "splits": {split: merge_splits([mark[split] for mark in marks]) for split in SPLITS},
    }


def _publish(out: Path, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Workers that finish together may each do this, to the same effect."""
    splits = manifest["splits"]
    if not splits["train"]["documents"]:
        raise InputError("The input holds no text: every file or record is empty or was skipped.")
    if 0 < manifest["pairs"] < sum(split["documents"] for split in splits.values()):
        raise InputError(MIXED_KINDS)
    used = {
        name for split in splits.values() for shard in split["shards"] for name in shard.values()
    }
    for name in names_in(out):
        if ShardWriter.NAME.fullmatch(name) and name not in used:  # of an attempt on other sources
            (out / name).unlink(missing_ok=True)
    tokenizer.save(out)
    MANIFEST.write(out, manifest | {"files": file_sums(tokenizer.files())})


def _summary(out: Path, manifest: dict[str, Any], parts_left: int) -> LooseResult:
    keys = "documents", "tokens"
    counts = {name: {key: split[key] for key in keys} for name, split in manifest["splits"].items()}
    return LooseResult(
        {
            **{key: sum(split[key] for split in counts.values()) for key in keys},
            **counts,
            "pairs": manifest["pairs"],
            "skipped": sum(manifest["skipped"].values()),
            "skipped_as": manifest["skipped"],
            "vocab_size": manifest["vocab_size"],
            "parts_left": parts_left,
            "path": str(out),
        }
    )
