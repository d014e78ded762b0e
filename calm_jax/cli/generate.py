"""`calm generate`"""

import dataclasses
from typing import Annotated, Any

from typer import Option

import calm_jax
from calm_jax._util.progress import stderr, warn
from calm_jax.cli import options
from calm_jax.cli.output import printable, report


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
    temperature: options.Temperature = "1",
    candidates: options.Candidates = None,
    exact: options.Exact = False,
    by_token: options.ByToken = False,
    top_k: options.TopK = None,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    semantic: options.Semantic = None,
    random_neighbours: options.RandomNeighbours = False,
    stop: options.Stop = None,
    chat: options.Chat = False,
    truncate: options.Truncate = False,
    sampling_steps: options.SamplingSteps = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Prompts at a time.")] = 16,
    kv: options.Kv = "exact",
    kv_budget: options.KvBudget = None,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    weight_dtype: options.WeightDtype = None,
    mesh: options.Mesh = None,
    offload: options.Offload = False,
    as_json: options.Json = False,
) -> None:
    """Continue prompts, printing the text as it is drawn."""
    given: Any = options.arguments(locals(), "prompt") | {
        "temperature": options.temperature(temperature)
    }
    from calm_jax.cache.size import show_bytes
    from calm_jax.decode.sampler import Sampler

    shown = [f"{text}\n\n" for text in prompt] if chat else prompt
    terminal = None if as_json else _Terminal(shown)
    with options.loaded_model(given, for_decoding=True) as loaded:
        result = calm_jax.generate(
            loaded.model, loaded.tokenizer, prompt, **given, on_text=terminal
        )
    if terminal:
        terminal(len(prompt) - 1, "")  # the last prompts may have drawn no text
    draws, fallbacks = (sum(getattr(o, n) for o in result.outputs) for n in ("draws", "fallbacks"))
    report({**dataclasses.asdict(result), "draws": draws, "fallbacks": fallbacks}, "", as_json)
    blocks = sum(-(-len(output.tokens) // loaded.model.block_size) for output in result.outputs)
    cost = f", {draws:,} draws for {blocks:,} blocks" if draws > blocks else ""
    cost += f", {show_bytes(result.cache_bytes)} of cache"
    cost += f", {result.restarts:,} restarts for lack of pages" if result.restarts else ""
    stderr.print(f"{result.tokens_per_second:,.0f} tokens/s{cost}", style="dim")
    if fallbacks and by_token and not semantic:  # the usual case, and no cause for alarm
        note = f"In {fallbacks:,} of {blocks:,} blocks too few candidates were left to sharpen "
        stderr.print(note + "every token. More --candidates reach further.", style="dim")
    elif fallbacks and not semantic:
        budget = Sampler(candidates=candidates, exact=exact).budget
        cause = "the exact sampler used up its" if exact else "too few matched among the"
        warn(
            f"For {fallbacks:,} of {blocks:,} blocks {cause} {budget:,} draws, so a fallback chose "
            "and the temperature is not met. Raise --candidates."
        )
