"""The output of OpenAI's batch API and of vLLM's, and the response objects inside it."""

from collections.abc import Iterator

from calm_jax._util.types import Json
from calm_jax.answers.banks.columns import LOST
from calm_jax.answers.banks.source import BankFile
from calm_jax.errors import InputError
from calm_jax.text.columns import Row


def matches(record: Row) -> bool:
    return "custom_id" in record and "response" in record


def rows(records: Iterator[Row], file: BankFile) -> Iterator[Row]:
    system, failed = file.system, []
    for record in records:
        response = record.get("response")
        body: Json = response.get("body") if isinstance(response, dict) else None
        found = replies(body)
        if record.get("error") or not found:
            file.remark("a request that failed, and left out")
            failed.append(record.get("custom_id"))
            continue
        system = body.get("model") or file.system
        if not file.options.golds and "gold" not in record:
            raise InputError(
                "A batch's output holds no right answers. Give `golds` a file with the columns "
                "'question_id' and 'gold', whose ids are the requests' custom_id or its start."
            )
        for number, reply in enumerate(found):
            if reply["finish_reason"] == "content_filter":
                file.remark("a request that failed, and left out")
                failed.append(record.get("custom_id"))
                continue
            names = {"system": system, "question_id": record.get("custom_id")}
            attempt = f"{record.get('id')} {number}"
            yield names | reply | {"attempt": attempt, "gold": record.get("gold")}
    # A failure does not name the model, of which a batch has one.
    yield from ({"system": system, "question_id": name, LOST: True} for name in failed)


def replies(body: Json) -> list[Row]:
    """The attempts in a completion, a chat completion or a response. Anything else has none."""
    match body:
        case {"choices": [_, *_] as choices} if all(isinstance(one, dict) for one in choices):
            found = [{"text": _text(c), "finish_reason": c.get("finish_reason")} for c in choices]
        case {"object": "response", "output": [*items], "status": "completed" | "incomplete"}:
            messages = (x for x in items if isinstance(x, dict) and x.get("type") == "message")
            text = "".join(text_of(message.get("content")) for message in messages)
            reason = "length" if body["status"] == "incomplete" else ""
            found = [{"text": text, "finish_reason": reason}]
        case _:
            return []
    usage = body.get("usage")
    if len(found) == 1 and isinstance(usage, dict):
        found[0]["tokens"] = usage.get("completion_tokens", usage.get("output_tokens"))
    return found


def _text(choice: Row) -> str:
    message = choice.get("message")
    return text_of(message.get("content") if isinstance(message, dict) else choice.get("text"))


def text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(text_of(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
