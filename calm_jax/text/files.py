"""Opens users' files, compressed or not, and names what goes wrong in reading them."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, BinaryIO, Literal, Protocol, TextIO

from xopen import xopen

from calm_jax._util.paths import Path
from calm_jax.errors import InputError

_COMPRESSION: dict[str, Literal["gz", "zst", "bz2", "xz"]]
_COMPRESSION = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}


class File(Protocol):
    """A path, or a file that is streamed from Hugging Face."""

    @property
    def suffix(self) -> str: ...
    @property
    def stem(self) -> str: ...
    def open(self, mode: str) -> IO[bytes]: ...


def is_compressed(path: File) -> bool:
    return path.suffix.lower() in _COMPRESSION


def format_suffix(path: File) -> str:
    """Such as ".csv", for "Data.CSV.gz"."""
    return (Path(path.stem).suffix if is_compressed(path) else path.suffix).lower()


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)  # unlike a look-up, refuses codecs that are not for text
    except LookupError:
        raise InputError(f"`encoding` {encoding} is unknown; try cp1252.") from None


@contextlib.contextmanager
def naming_faults(path: object, encoding: str) -> Iterator[None]:
    """Turns what goes wrong in decoding a file into an `InputError`."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). Name its "
            "encoding with `encoding`, such as cp1252 or utf-16, or leave the file out."
        ) from None
    except InputError:
        raise
    except Exception as error:
        # Each decompressor, and pyarrow, has error classes of its own.
        from_library = type(error).__module__ != "builtins"
        if not from_library and not isinstance(error, EOFError | OSError):
            raise
        cause = "cannot be read" if getattr(error, "errno", None) else "is cut off or damaged"
        raise InputError(f"{path} {cause}: {error}") from None


@contextlib.contextmanager
def decompressed(path: File) -> Iterator[BinaryIO]:
    compression = _COMPRESSION.get(path.suffix.lower())
    with path.open("rb") as raw, xopen(raw, "rb", format=compression, threads=0) as file:
        yield file


@contextlib.contextmanager
def open_text(path: File, encoding: str) -> Iterator[TextIO]:
    is_utf8 = "é".encode(encoding, "replace") == "é".encode()
    with (
        decompressed(path) as content,
        io.TextIOWrapper(content, "utf-8-sig" if is_utf8 else encoding) as file,
    ):
        yield file


def without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it has NUL characters, as binary files and UTF-16 do")
    return text
