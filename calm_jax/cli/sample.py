"""`calm sample`"""

import enum
from typing import Annotated, Any

from typer import Argument, Option

import calm_jax
from calm_jax._util.results import LooseResult
from calm_jax.cli import options
from calm_jax.cli.output import report


class Style(enum.StrEnum):
    direct = "direct"
    steps = "steps"


class Switch(enum.StrEnum):
    on = "on"
    off = "off"


def command(
    model: Annotated[
        str, Argument(metavar="MODEL|URL", help="A model, or an OpenAI-compatible server's …/v1.")
    ],
    task: Annotated[
        str,
        Option(
            metavar="NAME_OR_FILE",
            help="addition, lookup, math-physics, gsm8k, math500, aime24, aime25, mmlu-pro, "
            "hf:OWNER/NAME[/CONFIG][:SPLIT] or a file.",
        ),
    ],
    attempts: Annotated[int, Option(min=1, metavar="N", help="At each question.")],
    out: Annotated[str, Option(metavar="BANK.jsonl", help="An existing bank is completed.")],
    questions: Annotated[
        int | None,
        Option(min=1, metavar="N", help="A seeded sample. By default all, or 100 generated."),
    ] = None,
    shard: Annotated[
        str, Option(metavar="I/N", help="This worker's questions. Count from 0 or from 1.")
    ] = "0/1",
    system: Annotated[
        str | None, Option(metavar="NAME", help="By default the model's, with its settings.")
    ] = None,
    style: Annotated[Style, Option(help="Ask for the answer, or for steps to it.")] = Style.direct,
    shots: Annotated[
        int | None, Option(metavar="N", help="Worked examples: 4, or none for a task's file.")
    ] = None,
    examples: Annotated[
        str | None, Option(metavar="FILE", help="Take the examples from this task file.")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="FILE", help="A prompt with {question} in it, for the frame.")
    ] = None,
    columns: options.Columns = None,
    grader: Annotated[
        str | None, Option(help="auto, number, math, choice, exact, or FILE.py:NAME.")
    ] = None,
    verifier: options.Verifier = None,
    max_new_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="By default what the task and the model need."),
    ] = None,
    stop: options.Stop = None,
    temperature: Annotated[
        str | None, Option(metavar="T", help="Such as 0.7 or 1/3, and by default 1.")
    ] = None,
    recommended: Annotated[
        bool, Option("--recommended", help="Sample as the model's generation_config.json says.")
    ] = False,
    candidates: options.Candidates = None,
    exact: options.Exact = False,
    by_token: options.ByToken = False,
    top_k: options.TopK = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Likewise.")] = None,
    min_p: Annotated[float | None, Option(metavar="P", help="Likewise.")] = None,
    semantic: options.Semantic = None,
    random_neighbours: options.RandomNeighbours = False,
    agreement_draws: Annotated[
        int, Option(min=0, max=1024, metavar="N", help="CALM's further draws for its signal.")
    ] = 8,
    chat: options.Chat = False,
    system_prompt: Annotated[str | None, Option(metavar="TEXT", help="Implies --chat.")] = None,
    thinking: Annotated[
        Switch | None, Option(case_sensitive=False, help="Of a reasoning model. Implies --chat.")
    ] = None,
    thinking_budget: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="Close the thinking after so many.")
    ] = None,
    chat_arguments: Annotated[
        str | None, Option(metavar="JSON", help="Further variables for the chat template.")
    ] = None,
    served_model: Annotated[
        str | None, Option(metavar="NAME", help="A server's name for the model.")
    ] = None,
    request: Annotated[
        str | None, Option(metavar="JSON", help="Further fields for a server. null drops one.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="For a reply.")] = 3600,
    retries: Annotated[int, Option(min=0, metavar="N", help="Of a request that fails.")] = 5,
    truncate: options.Truncate = False,
    sampling_steps: options.SamplingSteps = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Attempts at a time.")] = 16,
    kv: options.Kv = "exact",
    kv_budget: options.KvBudget = None,
    encoding: options.Encoding = "utf-8",
    seed: options.Seed = 0,
    task_seed: Annotated[
        int, Option(min=0, metavar="N", help="Chooses the questions, and the examples.")
    ] = 0,
    dtype: options.Dtype = None,
    weight_dtype: options.WeightDtype = None,
    mesh: options.Mesh = None,
    offload: options.Offload = False,
    as_json: options.Json = False,
) -> None:
    """Draw repeated attempts at a task's questions into a bank, for `calm score`."""
    given: Any = options.arguments(locals()) | {
        "shard": options.shard(shard),
        "temperature": None if temperature is None else options.temperature(temperature),
        "thinking": thinking and thinking == Switch.on,
        "columns": options.mapping(columns, "--columns"),
        "chat_arguments": options.json_object(chat_arguments, "--chat-arguments"),
        "request": options.json_object(request, "--request"),
    }
    result = calm_jax.draw_bank(**given)
    report(result, _describe(result), as_json)


def _describe(result: LooseResult) -> str:
    lines = [
        "{bank} holds {rows:,} attempts of {system}, {new_rows:,} of them new.".format(**result)
    ]
    if result.missing_attempts:
        lines.append(
            "It lacks {missing_questions:,} of {questions:,} questions, and {missing_attempts:,} "
            "attempts in all.".format(**result)
        )
    if result.unreadable_golds:
        lines.append(f"Questions left out for their golds: {result.unreadable_golds:,}.")
    if result.truncated:
        lines.append(f"{result.truncated / result.rows:.1%} of the attempts were cut off.")
    if result.get("fallback_share"):
        lines.append(
            f"{result.fallback_share:.1%} of the blocks fell back, and so were drawn at another "
            "temperature than asked."
        )
    if result.new_rows:
        lines.append(f"{result.tokens_per_second:,.0f} tokens/s")
    if result.cache_bytes:
        from calm_jax.cache.size import show_bytes

        lines[-1] += f", {show_bytes(result.cache_bytes)} of cache"
    return "\n".join(lines)
