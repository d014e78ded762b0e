"""`calm bench train`, `generate` and `eval`"""

from typing import Annotated, Any

from typer import Argument, Option

from calm_jax._util.allocator import reuse_freed_memory
from calm_jax.cli import options
from calm_jax.cli.output import report, timings

Models = Annotated[
    list[str],
    Argument(metavar="MODEL|CONFIG...", help="Models, or configs for ones with random weights."),
]
Text = Annotated[
    str | None,
    Option(metavar="TEXT", help="Repeated to fill a stored model's context. By default random."),
]
_SPEED = {"tokens_per_second": "Tokens/s"}


def train(
    config: options.Config,
    overrides: options.Overrides = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="By default a window a CPU, and 4 an accelerator.")
    ] = None,
    repeats: options.Repeats = 3,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """A whole training step, optimiser included, on random tokens."""
    reuse_freed_memory(of_any_size=True)
    result = options.benchmark("train", locals())
    report(result, describe_training(result), as_json)


def describe_training(result: dict[str, Any]) -> str:
    names = {"model": "Model", "batch_size": "Batch", "window": "Window", **_SPEED}
    names["peak_bytes"] = "Peak MB"
    if "mfu" in result["rows"][0]:
        names["mfu"] = "MFU"
    return timings("A training step", result, names)


def generate(
    models: Models,
    batch_size: Annotated[list[str] | None, Option(metavar="N,N", help="By default 1.")] = None,
    context: Annotated[
        list[str] | None, Option(metavar="N,N", help="Tokens in a prompt. By default 128.")
    ] = None,
    temperature: Annotated[list[str] | None, Option(metavar="T,T", help="By default 1.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="EOS ends none.")] = 64,
    candidates: Annotated[
        int | None,
        Option(metavar="N", help="CALM's draws below T = 1. By default 200, or 16 by token."),
    ] = None,
    by_token: options.ByToken = False,
    prompt: Text = None,
    attempts: Annotated[
        bool, Option("--attempts", help="Give all sequences of a batch the same prompt.")
    ] = False,
    kv: options.Kv = "exact",
    plot: Annotated[str | None, Option(metavar="PNG", help="Plot latency and throughput.")] = None,
    overwrite: options.Overwrite = False,
    repeats: options.Repeats = 3,
    dtype: options.Dtype = None,
    weight_dtype: options.WeightDtype = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Generation with each model against the first. The first of each list stays as others vary."""
    given = locals() | {
        "batch_size": options.whole_numbers(batch_size, "--batch-size"),
        "context": options.whole_numbers(context, "--context"),
        "temperature": [*map(options.temperature, options.words(temperature))],
    }
    result = options.benchmark("generate", given)
    report(result, describe_generation(result), as_json)


def describe_generation(result: dict[str, Any]) -> str:
    names = {"model": "Model", "batch_size": "Batch", "context": "Context", "temperature": "T"}
    names |= {"seconds_per_prompt": "ms/prompt", "seconds_per_token": "ms/token", **_SPEED}
    if any(row["fallback_rate"] for row in result["rows"]):
        names["fallback_rate"] = "Fell back"
    return timings(f"{result['rows'][0]['new_tokens']} new tokens", result, names)


def evaluate(
    models: Models,
    window: Annotated[int, Option(min=2, metavar="TOKENS")] = 2048,
    samples: Annotated[int, Option(min=2, max=1024, metavar="S")] = 2,
    batch_size: Annotated[int, Option(min=1, metavar="N")] = 1,
    prompt: Text = None,
    repeats: options.Repeats = 3,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """BrierLM on one batch of windows, with each model against the first."""
    result = options.benchmark("eval", locals())
    title = f"BrierLM of {batch_size} × {window} tokens with {samples} samples"
    report(result, timings(title, result, {"model": "Model", **_SPEED}), as_json)
