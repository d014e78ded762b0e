"""Options that several commands share."""

import contextlib
import enum
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

import calm_jax
from calm_jax.errors import InputError


class Precision(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


MAX_SEED = 2**31 - 1

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(min=0, max=MAX_SEED, metavar="N", help="Seeds every random draw.")]
Model = Annotated[
    str,
    Argument(
        help="A run, a checkpoint in the original's format, or a Hugging Face folder or name."
    ),
]
Config = Annotated[str, Argument(help="A YAML file, or a preset such as tiny-calm or calm-m.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
]
Dtype = Annotated[
    Precision | None,
    Option(help="By default bfloat16 on an accelerator that has it, else float32."),
]
WeightDtype = Annotated[
    Precision | None,
    Option(help="Hold the dense weights in this. By default in --dtype, or on a CPU as stored."),
]
Mesh = Annotated[
    str | None,
    Option(metavar="AXIS=SIZE", help="Such as fsdp=4,tensor=2. `data` takes the other devices."),
]
Offload = Annotated[
    bool, Option("--offload", help="Keep the layers in host memory, and fetch each for its turn.")
]
Kv = Annotated[
    str,
    Option(
        "--kv",
        metavar="KV",
        help="The cache: exact, k4v2, k4v2-r128, k4v2-tokenwise, or a file from `calm allocate`.",
    ),
]
KvBudget = Annotated[
    str | None,
    Option(metavar="SIZE", help="The cache's memory, such as 2GiB. By default all that is needed."),
]
CompletionField = Annotated[
    str | None,
    Option(metavar="F", help="The field with a pair's completion. By default completion."),
]
PromptField = Annotated[
    str | None, Option(metavar="F", help="The field with a pair's prompt. By default prompt.")
]
Chat = Annotated[
    bool, Option("--chat", help="Put each prompt into the chat template, as a user's message.")
]
SamplingSteps = Annotated[
    int | None, Option(metavar="N", help="For a head that draws in steps. By default as stored.")
]
Temperature = Annotated[
    str, Option(metavar="T", help="Such as 0.7 or 1/3. 0 is the likeliest; CALM's is at most 1.")
]
Candidates = Annotated[
    int | None,
    Option(
        metavar="N",
        help="CALM's draws for a block below T = 1: 200, 16 by token, or 4096 if exact.",
    ),
]
Exact = Annotated[
    bool, Option("--exact", help="Give CALM the exact sampler, with --candidates as its budget.")
]
ByToken = Annotated[
    bool, Option("--by-token", help="Let CALM sharpen each token in turn, as a token model does.")
]
TopK = Annotated[int | None, Option(metavar="N", help="Wherever the model has logits.")]
TopP = Annotated[float, Option(metavar="P", help="Wherever the model has logits.")]
MinP = Annotated[
    float,
    Option(metavar="P", help="Keep the tokens with this share of the likeliest one's chance."),
]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")
]
Semantic = Annotated[
    int | None,
    Option(metavar="N", help="Semantic Sampling over N neighbours, such as 8. Not for CALM."),
]
RandomNeighbours = Annotated[
    bool, Option("--random-neighbours", help="The control for --semantic: random tokens instead.")
]
Truncate = Annotated[
    bool, Option("--truncate", help="Drop the start of a prompt that exceeds the context.")
]
Verifier = Annotated[
    str | None,
    Option(
        metavar="MODEL|FILE.py:NAME",
        help="Score each attempt by a token model's yes or no, or by f(question, text).",
    ),
]
Distributed = Annotated[
    bool, Option("--distributed", help="Find the other hosts of a TPU pod or a Slurm job.")
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", envvar="CALM_COORDINATOR", help="Or name process 0's address."),
]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", envvar="CALM_PROCESSES", help="How many there are.")
]
ProcessId = Annotated[
    int | None, Option(min=0, metavar="I", envvar="CALM_PROCESS_ID", help="Which this one is.")
]
Encoding = Annotated[str, Option(help="The encoding of the text files.")]
Columns = Annotated[
    list[str] | None,
    Option(metavar="COLUMN=FIELD,...", help="Where the file has a column, as in gold=answer."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a named file even if calm-jax did not write it.")
]
SkipBroken = Annotated[
    bool, Option("--skip-broken", help="Skip and count the records that cannot be read.")
]


def arguments(given: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """A command's `locals()` as those of its function, whose parameters have the flags' names."""
    kept = {name: x for name, x in given.items() if name not in ("as_json", *left_out)}
    return {name: x.value if isinstance(x, enum.Enum) else x for name, x in kept.items()}


def json_object(text: str | None, option: str) -> dict[str, Any] | None:
    try:
        if text is None or isinstance(value := json.loads(text), dict):
            return None if text is None else value
    except (ValueError, RecursionError):
        pass
    raise InputError(f"""{option} takes a JSON object, as in '{{"name": "value"}}'.""")


def temperature(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"Cannot read --temperature {text}. Write 0.7, or 1/3.") from None


def words(lists: list[str] | None) -> list[str]:
    """Of an option that may be repeated, and may hold several values with commas between."""
    return [word.strip() for text in lists or () for word in text.split(",")]


def mapping(lists: list[str] | None, option: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in words(lists)]
    if not all(equals for _, equals, _ in pairs):
        raise InputError(f"{option} takes NAME=VALUE pairs, with commas between them.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def shard(text: str) -> tuple[int, int]:
    """N/N is 0/N, so that workers cover everything whether they count from 0 or from 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text, re.ASCII)
    if not match or not max(int(match[1]), 1) <= int(match[2]):
        raise InputError(f"Cannot read --shard {text}. Two workers take 0/2 and 1/2.")
    return int(match[1]) % int(match[2]), int(match[2])


@contextlib.contextmanager
def loaded_model(given: dict[str, Any], for_decoding: bool) -> Iterator[Any]:
    """The model on its mesh. The arguments that say which, and how, are taken out of `given`."""
    import jax

    from calm_jax.core.mesh import make_mesh

    how = {key: given.pop(key) for key in ("dtype", "sampling_steps", "offload")}
    how |= {"param_dtype": given.pop("weight_dtype"), "for_decoding": for_decoding}
    with jax.set_mesh(make_mesh(given.pop("mesh"))):
        yield calm_jax.load(given.pop("model"), **how)
