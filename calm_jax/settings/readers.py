"""From what is typed after a flag to a setting's value.

A `ValueError` says what the flag takes, and the command line puts the flag's name before it.
"""

import json
import re


def fraction(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"takes a number such as 0.7 or 1/3, not {text}") from None


def json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("""takes a JSON object, as in '{"name": "value"}'""")
    return value


def words(lists: list[str]) -> list[str]:
    """Of a flag that may be repeated, and may hold several values with commas between."""
    return [word.strip() for text in lists for word in text.split(",")]


def fractions(lists: list[str]) -> list[float]:
    return [fraction(word) for word in words(lists)]


def mapping(lists: list[str]) -> dict[str, str]:
    pairs = [word.partition("=") for word in words(lists)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("takes NAME=VALUE pairs, with commas between them")
    return {name.strip(): value.strip() for name, _, value in pairs}


def whole_numbers(lists: list[str]) -> list[int]:
    if not all(word.isdecimal() and len(word) < 10 for word in words(lists)):
        raise ValueError("takes whole numbers, such as 64,256")
    return [int(word) for word in words(lists)]


def shard(text: str) -> tuple[int, int]:
    """N/N is 0/N, so that workers cover everything whether they count from 0 or from 1."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text, re.ASCII)
    if not match or not max(int(match[1]), 1) <= int(match[2]):
        raise ValueError(f"takes 0/2 and 1/2 for two workers, not {text}")
    return int(match[1]) % int(match[2]), int(match[2])
