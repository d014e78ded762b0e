"""Hugging Face's chat templates, which are Jinja programs and so run in its sandbox."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError
from calm_jax.text.thinking import MARKS, opened_by

if TYPE_CHECKING:
    import jinja2.parser

_PLACEHOLDER = "\ue000message\ue000"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat:
    """How a message is put to a chat model."""

    system_prompt: str | None = None
    thinking: bool | None = None  # by default as the template has it
    arguments: Mapping[str, Json] = dataclasses.field(default_factory=dict)  # for the template
    date: str | None = None  # for a template that prints it, as YYYY-MM-DD. By default today

    def messages(self, message: str) -> list[dict[str, str]]:
        user = {"role": "user", "content": message}
        if self.system_prompt is None:
            return [user]
        return [{"role": "system", "content": self.system_prompt}, user]

    @property
    def template_arguments(self) -> JsonObject:
        """Qwen's and GLM's templates read the first name, and DeepSeek's the second."""
        names = () if self.thinking is None else ("enable_thinking", "thinking")
        return dict.fromkeys(names, self.thinking) | dict(self.arguments)


def render(
    template: str,
    messages: Sequence[Mapping[str, str]],
    names: Mapping[str, object],
    date: str | None,
) -> str:
    now = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
    usual = {
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": now.strftime,
    }
    try:
        return _compiled(template).render(usual | dict(names), messages=messages)
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template fails: {error}") from None


def ask(
    template: str, message: str, chat: Chat, special_tokens: Mapping[str, str], opener: str
) -> tuple[str, range]:
    """The text that asks for a reply to a user's `message`, and where in it the message lies.

    `opener` starts the model's thinking, if it thinks.
    """

    def text_for(content: str, chat: Chat = chat) -> str:
        names = {**special_tokens, **chat.template_arguments}
        return render(template, chat.messages(content), names, chat.date)

    text, frame = text_for(message), text_for(_PLACEHOLDER)
    before, _, after = frame.partition(_PLACEHOLDER)
    own = range(len(before), len(text) - len(after))
    if chat.thinking is False and opener:
        has_switch = frame != text_for(_PLACEHOLDER, dataclasses.replace(chat, thinking=True))
        if not has_switch:  # so it is given a thought that is empty
            text += "" if opened_by(text) else f"{opener}\n"
            text += f"\n{MARKS[opener]}\n\n"
    return text, own


@functools.lru_cache(4)
def _compiled(template: str) -> "jinja2.Template":
    from jinja2 import ext, sandbox  # rarely needed

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: "jinja2.parser.Parser") -> "list[jinja2.nodes.Node]":
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def to_json(value: Json, **options: Json) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = to_json
    return environment.from_string(template)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
