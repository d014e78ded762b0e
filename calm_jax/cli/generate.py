"""`calm generate`"""

import dataclasses
from typing import Annotated

from typer import Option

from calm_jax.cli import options
from calm_jax.cli.output import printable, report
from calm_jax.errors import InputError


class _Terminal:
    """Prints each prompt, and then its continuation as it arrives."""

    def __init__(self, prompts: list[str]) -> None:
        self._prompts, self._started = prompts, 0

    def __call__(self, index: int, text: str) -> None:
        while self._started <= index:
            rule = "\n---\n" if self._started else ""
            print(rule + printable(self._prompts[self._started]), end="")
            self._started += 1
        print(printable(text), end="", flush=True)


def command(
    model: options.Model,
    prompt: Annotated[
        list[str], Option(metavar="TEXT", help="May be repeated. Repeats are independent attempts.")
    ],
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="Unless EOS comes first.")] = 64,
    temperature: Annotated[float, Option(metavar="T", help="Only 1 is supported.")] = 1.0,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Prompts at a time.")] = 16,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Continue prompts, printing the text as it is drawn."""
    if temperature != 1:
        raise InputError(f"--temperature {temperature} is not supported; only 1 is.")
    import jax

    from calm_jax.core.mesh import make_mesh
    from calm_jax.decode import generate
    from calm_jax.io.load import load
    from calm_jax.progress import stderr

    terminal = None if as_json else _Terminal(prompt)
    with jax.set_mesh(make_mesh(mesh)):
        loaded = load(model, dtype=dtype and dtype.value)
        result = generate(
            loaded.model,
            loaded.tokenizer,
            prompt,
            max_new_tokens=max_new_tokens,
            seed=seed,
            batch_size=batch_size,
            on_text=terminal,
        )
    if terminal:
        terminal(len(prompt) - 1, "")  # the last prompts may have drawn no text
    report(dataclasses.asdict(result), "", as_json)
    stderr.print(f"{result.tokens_per_second:,.0f} tokens/s", style="dim")
