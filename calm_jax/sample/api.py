"""`draw_bank`"""

import dataclasses
import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from calm_jax._store.digests import fingerprint
from calm_jax._util.paths import PathLike, several
from calm_jax._util.progress import warn
from calm_jax._util.results import LooseResult
from calm_jax.answers.banks.verifier import names_function
from calm_jax.answers.banks.writer import bank_path, begun_in, begun_with
from calm_jax.answers.tasks.functions import source_file
from calm_jax.answers.tasks.task import Task, open_task
from calm_jax.errors import InputError
from calm_jax.sample.bank import BankJob, shard_of
from calm_jax.sample.options import EngineOptions, ServerOptions
from calm_jax.sample.requests import Asking
from calm_jax.sample.verifiers import open_verifier
from calm_jax.settings.tasks import Prompting, Style
from calm_jax.text.chat import Chat
from calm_jax.text.thinking import THINKING_TOKENS
from calm_jax.text.tokenizer import recommended_sampling

if TYPE_CHECKING:
    from jax.sharding import Mesh

_PLAIN_SAMPLING = {"temperature": 1.0, "top_k": None, "top_p": 1.0, "min_p": 0.0}


def draw_bank(
    model: PathLike,
    task: PathLike,
    *,
    attempts: int,
    out: PathLike,
    questions: int | None = None,
    shard: tuple[int, int] = (0, 1),
    system: str | None = None,
    style: Style = "direct",
    shots: int | None = None,
    examples: PathLike | None = None,
    template: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    task_seed: int = 0,
    grader: str | None = None,
    verifier: PathLike | Callable[[str, str], float] | None = None,
    chat: bool = False,
    system_prompt: str | None = None,
    thinking: bool | None = None,
    thinking_budget: int | None = None,
    chat_arguments: Mapping[str, Any] | None = None,
    stop: str | Sequence[str] = (),
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    recommended: bool = False,
    seed: int = 0,
    batch_size: int = 16,
    served_model: str | None = None,
    request: Mapping[str, Any] | None = None,
    timeout: float = 3600.0,
    retries: int = 5,
    mesh: "str | Mesh | None" = None,
    **engine: Any,
) -> LooseResult:
    """Draws repeated attempts at a task's questions into a bank, as `calm sample` does.

    A bank that exists is completed, if it was begun with the same settings.

    Args:
        model: Anything that `load` takes, or a server's address, which ends in /v1.
        task: "addition", "lookup", "math-physics", "gsm8k", "math500", "aime24", "aime25",
            "mmlu-pro", `hf:OWNER/NAME[/CONFIG][:SPLIT]`, or a file of questions.
        attempts: At each question.
        out: The bank, a .jsonl file.
        questions: How many to ask, as a seeded sample. By default all, or 100 generated ones.
        shard: (i, n) for worker i of n.
        system: The name in the bank. By default the model's, with its settings.
        style: "direct" asks for the answer, and "steps" for the steps to it.
        shots: The number of worked examples.
        examples: A file of questions to take them from.
        template: A text file with `{question}` in it, which replaces the prompt's frame.
        columns: Where the task has each column, as in `{"gold": "final_answer"}`.
        encoding: Of the text files.
        task_seed: Chooses the questions, and the examples.
        grader: As for `score_banks`.
        verifier: Likewise. Its scores are stored.
        chat: Whether each prompt is a user's message. The next four imply it.
        system_prompt: Goes before that message.
        thinking: Switches a reasoning model's thinking on or off.
        thinking_budget: The tokens after which its thinking is closed for it.
        chat_arguments: For the chat template, such as `{"reasoning_effort": "low"}`.
        stop: Strings that end an attempt outside its thinking, in place of the task's own.
        max_new_tokens: By default what the task and the model need.
        temperature: As for `generate`, and so are `top_k`, `top_p` and `min_p`.
        top_k: See `temperature`.
        top_p: See `temperature`.
        min_p: See `temperature`.
        recommended: Whether those four default to the model's generation_config.json.
        seed: Of the attempts.
        batch_size: Attempts, or requests, at a time.
        served_model: The server's name for the model. Its key is read from OPENAI_API_KEY.
        request: Further fields for each request. None takes one out.
        timeout: Seconds for a request and its whole reply.
        retries: Of a request that fails.
        mesh: The devices for our own engine, such as "tensor=2".
        **engine: For our own engine: `candidates`, `exact`, `by_token`, `semantic`,
            `random_neighbours`, `truncate`, `kv` and `kv_budget` as for `generate`; `dtype`,
            `weight_dtype`, `sampling_steps` and `offload` as for `load`; and `agreement_draws`,
            CALM's further draws for its signal.

    Returns:
        The `bank`, its `rows`, how many are `truncated`, its `missing_questions` and
        `missing_attempts`, the task's `unreadable_golds`, and `tokens_per_second`. CALM below
        temperature 1 adds the `fallback_share` of its blocks.

    Example:
        ```python
        calm_jax.draw_bank("runs/calm", "addition", attempts=8, out="bank.jsonl", temperature=0.5)
        ```
    """
    path = bank_path(out)
    name = os.fspath(model)
    own = EngineOptions(**engine)
    is_served = name.startswith(("http://", "https://"))
    _check(is_served, served_model, own, thinking_budget, request)
    begun = begun_with(path) or {}
    chat_settings = {
        "system_prompt": system_prompt,
        "thinking": thinking,
        "thinking_budget": thinking_budget,
        "chat_arguments": chat_arguments or None,
    }
    chat_settings = {key: value for key, value in chat_settings.items() if value is not None}
    chat = chat or bool(chat_settings) or (is_served and bool(begun.get("chat")))
    date = begun_in(path).get("date") or datetime.date.today().isoformat()
    # A bank keeps its first order of questions, so that it can grow.
    is_sampled = begun_in(path).get("sampled", False) if begun else questions is not None
    chatting = Chat(
        system_prompt=system_prompt, thinking=thinking, arguments=chat_arguments or {}, date=date
    )
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = {key: value for key, value in given.items() if value is not None}
    judge = getattr(verifier, "__qualname__", "a function") if callable(verifier) else verifier
    settings = {"verifier": judge and os.fspath(judge), **chat_settings}

    def task_for(chat: bool, whole: bool = False) -> Task:
        return open_task(
            task,
            None if whole else questions,
            Prompting(
                style=style,
                shots=shots,
                examples=examples,
                grader=grader,
                encoding=encoding,
                columns=columns,
                template=template,
            ),
            seed=task_seed,
            stop=several(stop),
            for_chat=chat,
            sampled=is_sampled and not whole,
        )

    def job_for(
        asked: Task, sampling: Mapping[str, Any], further_tags: list[str], **contents: str
    ) -> BankJob:
        tags = _tags(sampling, own, style, shots, template, chat and not is_served, thinking, seed)
        known = {"grader": grader, "verifier": None if callable(verifier) else verifier}
        whole = task_for(chat, whole=True) if is_sampled and shard[1] > 1 else asked
        return BankJob(
            out=path,
            task=asked,
            attempts=attempts,
            system=system or " ".join([served_model or _last_part(name), *tags, *further_tags]),
            questions=shard_of(asked, whole, shard),
            circumstances={
                "date": date,
                "sampled": is_sampled,
                "contents": _contents(known) | contents,
            },
        )

    def from_model(asked: Task) -> dict[str, Any]:
        from calm_jax.sample.engine import decoding_for, fill_from_model, open_model

        with open_model(name, own, mesh) as loaded:
            advice = _recommended(loaded.tokenizer.sampling, name) if recommended else {}
            sampling = _PLAIN_SAMPLING | advice | given
            decoding = decoding_for(
                own,
                sampling,
                max_new_tokens=max_new_tokens,
                chat=chatting if chat else None,
                thinking_budget=thinking_budget,
                seed=seed,
            )
            verify = open_verifier(verifier, own.dtype) if verifier else None
            job = job_for(asked, sampling, [])
            identity = {"chat": chat, **settings}
            return fill_from_model(job, loaded, decoding, own, identity, verify, batch_size)

    def from_server(asked: Task, chat: bool) -> dict[str, Any]:
        from calm_jax.sample.served import connect, fill_from_server, tags_for
        from calm_jax.sample.server import NoSuchRoute

        options = ServerOptions(
            model=str(served_model), request=request or {}, timeout=timeout, retries=retries
        )
        try:
            with connect(name, options) as connection:
                source = connection.model.source
                sends_all = not begun or "sent" in begun
                is_read_here = recommended and sends_all
                advice = _recommended(recommended_sampling(source), source) if is_read_here else {}
                sampling = _PLAIN_SAMPLING | advice | given
                sent, tags = sampling | {"top_k": sampling["top_k"] or -1}, []
                if recommended and not sends_all:  # the bank began by leaving them to the server
                    sent, tags = dict.fromkeys(_PLAIN_SAMPLING) | given, ["recommended"]
                is_limit_ours = sends_all and not chat and not max_new_tokens
                asking = Asking(
                    model=options.model,
                    chat=chatting if chat else None,
                    sampling=sent,
                    sends_all=sends_all,
                    max_new_tokens=max_new_tokens or (None if chat else asked.max_new_tokens),
                    thinking_tokens=THINKING_TOKENS if is_limit_ours else None,
                    stop=asked.stop,
                    request=options.request,
                )
                verify = open_verifier(verifier) if verifier else None
                tags += tags_for(connection.model, asking)
                job = job_for(asked, sampling, tags, model=str(connection.model))
                identity = {"chat": chat, **settings}
                return fill_from_server(job, connection, asking, identity, verify, batch_size, seed)
        except NoSuchRoute:
            if chat or begun_with(path):
                raise
        warn("The server does not continue plain text, so each prompt is put to it with `chat`.")
        return from_server(task_for(chat=True), chat=True)

    result = from_server(task_for(chat), chat) if is_served else from_model(task_for(chat))
    cut, rows = result["truncated"], result["rows"]
    if cut:
        warn(
            f"{cut:,} of {rows:,} attempts ({cut / rows:.0%}) were CUT OFF, and count as wrong. "
            "Raise `max_new_tokens`"
            + (", or give a `thinking_budget`." if chat and not is_served else ".")
        )
    return LooseResult(result)


def _check(
    is_served: bool, served_model: str | None, own: EngineOptions, budget: Any, request: Any
) -> None:
    if is_served != bool(served_model) or (request and not is_served):
        raise InputError("A server's address and `served_model` go together, as does `request`.")
    changed = [
        key for key, x in dataclasses.asdict(own).items() if x != getattr(EngineOptions, key)
    ]
    if is_served and (changed := changed + ["thinking_budget"] * (budget is not None)):
        raise InputError(
            f"`{changed[0]}` is for our own engine. Pass a server's own settings with `request`."
        )


def _recommended(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    if settings.get("repetition_penalty", 1) != 1:
        warn(f"{name} also recommends a repetition penalty, which calm-jax does not apply.")
    usable = {key: settings[key] for key in _PLAIN_SAMPLING if key in settings}
    if not usable:
        raise InputError(
            f"{name} has no generation_config.json here that recommends sampling settings. Give "
            "`temperature`, `top_k` and `top_p` in place of `recommended`."
        )
    return usable | {"top_k": max(int(usable.get("top_k", 0)), 0) or None}


def _contents(names: Mapping[str, Any]) -> dict[str, str]:
    """Of the functions and models that the settings know only by name."""
    paths = {role: os.fspath(name) for role, name in names.items() if name}
    return {
        role: fingerprint(source_file(name) if names_function(name) else name)[:12]
        for role, name in paths.items()
        if role == "verifier" or names_function(name)
    }


def _tags(
    sampling: Mapping[str, Any],
    own: EngineOptions,
    style: str,
    shots: int | None,
    template: PathLike | None,
    chat: bool,
    thinking: bool | None,
    seed: int,
) -> list[str]:
    """What tells this system from the model with its default settings."""
    kv = _last_part(os.fspath(own.kv)).lower()
    tags = {
        "T={temperature:.3g}".format(**sampling): sampling["temperature"] != 1,
        f"candidates={own.candidates}": own.candidates,
        "exact": own.exact,
        "by-token": own.by_token,
        "top-k={top_k}".format(**sampling): sampling["top_k"],
        "top-p={top_p}".format(**sampling): sampling["top_p"] < 1,
        "min-p={min_p}".format(**sampling): sampling["min_p"],
        f"semantic={own.semantic}": own.semantic,
        "random-neighbours": own.random_neighbours,
        **({kv: True} if kv != "exact" else {}),
        "steps": style == "steps",
        f"shots={shots}": shots is not None,
        _last_part(os.fspath(template or "")): template,
        "chat": chat,
        f"thinking={'on' if thinking else 'off'}": thinking is not None,
        f"seed={seed}": seed,
    }
    return [tag for tag, applies in tags.items() if applies]


def _last_part(name: str) -> str:
    return os.path.basename(os.path.abspath(name))
