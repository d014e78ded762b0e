"""Reads an attempt from a server's response."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from calm_jax._util.types import Json
from calm_jax.answers.banks.columns import TRUNCATED
from calm_jax.answers.banks.foreign.openai import text_of
from calm_jax.sample.confidence import WINDOW, window_signals
from calm_jax.text.thinking import stop_place

_ENDS = None, "stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls"
_CUT_OFF = *TRUNCATED, "repetition"  # vLLM ends an attempt that it finds going round in circles
_UNKNOWN = -9999.0  # what OpenAI and vLLM give in place of a log-probability


class Filtered(Exception):
    """The server holds back what the model wrote."""


@dataclasses.dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str  # where the server has taken it out of the text
    stop_reason: str
    tokens: int  # 0 if the server does not count them
    prompt_tokens: int
    signals: dict[str, float]
    model: str | None  # as the server names it

    @property
    def is_all_reasoning(self) -> bool:
        return bool(self.reasoning.strip()) and not self.text.strip() and self.stop_reason == "eos"


def read_reply(response: Json, opening: str, stop: Sequence[str]) -> Reply:
    """`opening` is the mark with which the prompt has opened the thinking, or "".

    A response without an attempt in it raises a ValueError, or the error of looking for one.
    """
    choice = response["choices"][0]
    end = choice.get("finish_reason")
    if end == "content_filter":
        raise Filtered
    message = choice.get("message") or {}
    content = message.get("content") if message else choice["text"]
    reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
    if end not in (*_ENDS, *_CUT_OFF) or not (end or content or reasoning):
        raise ValueError(f"it ended by {end}")

    text = opening + text_of(content)
    stop_reason = "length" if end in _CUT_OFF else "eos"
    searched = text.lstrip() if reasoning else text
    place = stop_place(searched, stop)
    if place is not None:
        text, stop_reason = searched[:place], "stop"

    usage = response.get("usage") or {}
    own, alternatives = _log_probabilities(choice.get("logprobs") or {})
    return Reply(
        text=text,
        reasoning=reasoning,
        stop_reason=stop_reason,
        tokens=int(usage.get("completion_tokens") or len(own)),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        signals=_signals(own, alternatives),
        model=text_of(response.get("model")) or None,
    )


def _log_probabilities(logprobs: Mapping[str, Json]) -> tuple[list[float], list[list[float]]]:
    """Of each token that was drawn, and of the likeliest ones in its place."""
    entries = logprobs.get("content")
    if entries:
        best = [[x["logprob"] for x in entry.get("top_logprobs") or ()] for entry in entries]
        return [entry["logprob"] for entry in entries], best
    best = [list((top or {}).values()) for top in logprobs.get("top_logprobs") or ()]
    return logprobs.get("token_logprobs") or [], best


def _signals(own: list[float], alternatives: list[list[float]]) -> dict[str, float]:
    """Their means over the tokens. A mean over a value that is unknown is NaN.

    The entropy takes all tokens beyond the listed ones for one, and so is a lower bound.
    """
    signals = {}
    if own:
        drawn = np.array(own, float)
        drawn[drawn <= _UNKNOWN] = math.nan
        signals = {"log_probability": float(drawn.mean()), **window_signals(drawn, WINDOW)}
    if alternatives and min(map(len, alternatives)) > 1:
        p = np.zeros((len(alternatives), max(map(len, alternatives)) + 1))
        for row, values in zip(p, alternatives, strict=True):
            row[: len(values)] = np.sort(np.nan_to_num(np.exp(np.array(values, float))))[::-1]
        p[:, -1] = np.maximum(1 - p.sum(1), 0)
        signals["entropy"] = float(-(p * np.log(np.where(p > 0, p, 1))).sum(1).mean())
        signals["margin"] = float(np.mean(p[:, 0] - p[:, 1]))
    return signals
