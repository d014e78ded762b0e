"""Hugging Face's chat templates, which are Jinja programs and so run in its sandbox."""

import datetime
import json
from typing import Any, NoReturn

from calm_jax.errors import InputError

_PLACEHOLDER = "\ue000message\ue000"


def render(template: str, message: str, special_tokens: dict[str, str]) -> tuple[str, range]:
    """The text that asks for a reply to a user's `message`, and where in it the message lies."""
    from jinja2 import sandbox  # rarely needed

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    names = {
        **special_tokens,
        "add_generation_prompt": True,
        "raise_exception": refuse,
        "strftime_now": datetime.datetime.now().strftime,
    }
    try:
        program = environment.from_string(template)
        text, frame = (
            program.render(messages=[{"role": "user", "content": content}], **names)
            for content in (message, _PLACEHOLDER)
        )
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template fails: {error}") from None
    before, _, after = frame.partition(_PLACEHOLDER)
    return text, range(len(before), len(text) - len(after))
