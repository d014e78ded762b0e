from typing import TYPE_CHECKING

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import report
from calm_jax.settings.banks import Drawing

if TYPE_CHECKING:
    from calm_jax.sample.bank import DrawnBank


@with_flags
def command(settings: Drawing, as_json: options.Json = False) -> None:
    """Draw repeated attempts at a task's questions into a bank, for `calm score`."""
    drawn = calm_jax.draw_bank(**settings.keywords())
    report(drawn, _describe(drawn), as_json)


def _describe(drawn: "DrawnBank") -> str:
    lines = [
        f"{drawn.bank} holds {drawn.rows:,} attempts of {drawn.system}, "
        f"{drawn.new_rows:,} of them new."
    ]
    if drawn.missing_attempts:
        lines.append(
            f"It lacks {drawn.missing_questions:,} of {drawn.questions:,} questions, and "
            f"{drawn.missing_attempts:,} attempts in all."
        )
    if drawn.unreadable_golds:
        lines.append(f"Questions left out for their golds: {drawn.unreadable_golds:,}.")
    if drawn.truncated:
        lines.append(f"{drawn.truncated / drawn.rows:.1%} of the attempts were cut off.")
    if drawn.fallback_share:
        lines.append(
            f"{drawn.fallback_share:.1%} of the blocks fell back, and so were drawn at another "
            "temperature than asked."
        )
    if drawn.new_rows:
        lines.append(f"{drawn.tokens_per_second:,.0f} tokens/s")
    if drawn.cache_bytes:
        from calm_jax.cache.size import show_bytes

        lines[-1] += f", {show_bytes(drawn.cache_bytes)} of cache"
    return "\n".join(lines)
