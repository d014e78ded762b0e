"""What `kv` names: the bits of each layer's keys and values, and how they are grouped."""

import dataclasses
import re
from typing import Literal, NamedTuple, Self, get_args

from calm_jax._store.manifests import Manifest
from calm_jax._store.storage import make_folder
from calm_jax._util.paths import Path, PathLike, as_path, is_file
from calm_jax._util.types import Json
from calm_jax.errors import InputError
from calm_jax.kernels.paged_attention.pages import BITS, PAGE, Codec

Layout = Literal["kivi", "tokenwise"]
Pair = tuple[int, int]  # the bits of the keys and of the values
LayerBits = Pair | tuple[Pair, ...]  # one pair, or a pair for each KV head

FORMAT_VERSION = 1
MAX_WINDOW = 4096

_MAX_FILE_BYTES = 2**20
_NAME = re.compile(r"k(\d{1,2})v(\d{1,2})(?:-(tokenwise)|-r(\d{1,9}))?", re.IGNORECASE | re.ASCII)


class LayerFormat(NamedTuple):
    keys: Codec = Codec()
    values: Codec = Codec()
    window: int = 0  # at least this many of the newest positions are read exact


@dataclasses.dataclass(frozen=True)
class CacheFormat:
    """How a KV cache stores its numbers. The default is exact.

    >>> CacheFormat.parse("k4v2-r128") == CacheFormat(bits=((4, 2),), window=128)
    True

    Attributes:
        bits: The bits of the keys and of the values (2, 3, 4 or 8): one pair for all layers, or a
            pair for each. In place of its pair, every layer may have a pair for each KV head.
        layout: KIVI's, or "tokenwise", which groups keys as it does values and keeps nothing exact.
        window: How many of the newest positions KIVI's layout keeps exact. A multiple of 32.
    """

    bits: tuple[LayerBits, ...] = ()
    layout: Layout = "kivi"
    window: int = PAGE

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "bits", tuple(map(_read_layer, self.bits)))
        except (TypeError, ValueError):
            raise InputError("bits is a list of pairs, such as [[4, 2]].") from None
        if len({len(layer) * isinstance(layer[0], tuple) for layer in self.bits}) > 1:
            raise InputError(
                "If one layer has bits for each head, all need them for as many heads."
            )
        for bits in (bits for pair in self._pairs for bits in pair):
            if type(bits) is not int or bits not in BITS:
                raise InputError(f"Keys and values take 2, 3, 4 or 8 bits, not {bits!r}.")
        if self.layout not in get_args(Layout):
            raise InputError(f"The layout is kivi or tokenwise, not {self.layout!r}.")
        if type(self.window) is not int or self.window not in range(PAGE, MAX_WINDOW + 1, PAGE):
            raise InputError(
                f"The exact window is a multiple of {PAGE} from {PAGE} to {MAX_WINDOW}, "
                f"not {self.window!r}."
            )

    @classmethod
    def parse(cls, kv: "CacheFormat | PathLike") -> "CacheFormat":
        """Reads `exact`, `k4v2`, `k4v2-r128`, `k4v2-tokenwise`, or a file from `calm allocate`."""
        if isinstance(kv, CacheFormat):
            return kv
        name = str(kv).strip()
        if name.lower() == "exact":
            return cls()
        match = _NAME.fullmatch(name)
        if match:
            layout: Layout = "tokenwise" if match[3] else "kivi"
            return cls(((int(match[1]), int(match[2])),), layout, int(match[4] or PAGE))
        path = as_path(kv)
        if not is_file(path):
            raise InputError(
                f"`kv` {kv} is neither a file nor a format. Write exact, k4v2, k4v2-r128 (with an "
                "exact window of 128), k4v2-tokenwise, or a file from `calm allocate`."
            )
        return cls._read(path)

    @classmethod
    def _read(cls, path: Path) -> Self:
        if path.stat().length > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is not a file from `calm allocate`.")
        content = Manifest(path.name, FORMAT_VERSION).read(path.parent)
        del content["format_version"]
        unknown = content.keys() - {"bits", "layout", "window"}
        if unknown:
            raise InputError(f"{path} has {min(unknown)!r}. Its keys are bits, layout and window.")
        if not content.get("bits"):
            raise InputError(f"{path} has no bits: a pair for keys and values in each layer.")
        try:
            return cls(**content)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Writes a file that `parse` reads."""
        file = as_path(path)
        make_folder(file.parent)
        Manifest(file.name, FORMAT_VERSION).write(file.parent, dataclasses.asdict(self))

    @property
    def exact_positions(self) -> int:
        """The longest sequence that is read without any error, if `bits` are set."""
        return self.window + PAGE - 1 if self.layout == "kivi" else 0

    @property
    def _parts(self) -> int:
        """Into how many caches a layer's is split."""
        return len(self._pairs) // len(self.bits) if self.bits else 1

    @property
    def _pairs(self) -> list[Pair]:
        return [pair for layer in self.bits for pair in pairs_of(layer)]

    def layers(self, count: int, kv_heads: int | None = None) -> tuple[LayerFormat, ...]:
        """One for each of `count` layers. With bits for each head, one for each head of each."""
        if not self.bits:
            return (LayerFormat(),) * count
        if len(self.bits) not in (1, count):
            raise InputError(
                f"`kv` has bits for {len(self.bits)} layers, and the model has {count}. "
                "Run `calm allocate` on this model."
            )
        if self._parts not in (1, kv_heads):
            fault = f"the model has {kv_heads}" if kv_heads else "this takes one pair for all"
            raise InputError(f"`kv` has bits for {self._parts} KV heads, and {fault}.")
        kivi = self.layout == "kivi"
        window = self.window if kivi else 0
        formats = [LayerFormat(Codec(k, kivi), Codec(v), window) for k, v in self._pairs]
        return tuple(formats * (count // len(self.bits)))


def pairs_of(layer: LayerBits) -> tuple[Pair, ...]:
    heads = tuple(head for head in layer if isinstance(head, tuple))
    bits = [number for number in layer if not isinstance(number, tuple)]
    return heads or ((bits[0], bits[1]),)


def _read_layer(layer: Json) -> LayerBits:
    if len(layer) and all(isinstance(head, list | tuple) for head in layer):
        return tuple((k, v) for k, v in layer)
    keys, values = layer
    if isinstance(keys, list | tuple):
        raise TypeError
    return keys, values


EXACT = CacheFormat()
