from typing import TYPE_CHECKING

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import columns, report
from calm_jax.settings.compression import Allocating

if TYPE_CHECKING:
    from calm_jax.compress.allocate import Allocation


@with_flags
def command(settings: Allocating, as_json: options.Json = False) -> None:
    """Choose the bits of each layer's keys and values within a budget."""
    result = calm_jax.allocate_bits(**settings.keywords())
    report(result, _describe(result), as_json)


def _describe(result: "Allocation") -> str:
    from calm_jax.cache.formats import pairs_of
    from calm_jax.cache.size import show_bytes

    rows = [["Layer", "Keys", "Values"]]
    rows[0] += [name.replace("_", " ").capitalize() for name in result.errors]
    for layer, bits in enumerate(result.bits):
        keys, values = (" ".join(map(str, side)) for side in zip(*pairs_of(bits), strict=True))
        errors = [f"{column[layer]:.2e}" for column in result.errors.values()]
        rows.append([str(layer), keys, values, *errors])
    size = f"{show_bytes(result.cache_bytes)} for {result.length:,} tokens"
    plot = f"The plot is {result.plot}. " if result.plot else ""
    summary = f"{result.mean_bits:.2f} bits a number: {size}. {plot}Use --kv {result.path}"
    return f"{columns(rows)}\n{summary}"
