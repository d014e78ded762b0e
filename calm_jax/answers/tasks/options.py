"""The choices of a multiple-choice question, and which of them its gold names."""

import itertools
import re
import string

from calm_jax._util.types import Json
from calm_jax.errors import InputError
from calm_jax.text.cells import label
from calm_jax.text.columns import Row
from calm_jax.text.lists import as_list

LETTERS = string.ascii_uppercase

_OPTION_COLUMN = re.compile(r"(?i)\W*(?:option|choice|answer|ending|opt?)[\W_]*([a-z]|\d\d?)\W*")
_SEVERAL = re.compile(r"[A-Z](?:(?:,? and |[,;] ?| )?[A-Z])+")

Choices = dict[str, str]  # each one's text, in order, under the name that the file gives it
Readings = dict[str, str]  # each way to read a gold, such as "index", with the letter that it gives


def read_choices(row: Row) -> Choices:
    cell = as_list(row.get("choices"))
    match cell:
        case {"label": list(names), "text": list(texts)} if len(names) == len(texts):  # as in ARC
            pairs = list(zip(names, texts, strict=True))
        case dict():
            pairs = list(cell.items())
        case [_, *_]:
            pairs = list(zip(itertools.cycle(LETTERS), cell))
        case _:
            pairs = [(LETTERS[0], [cell])] if cell else _in_columns(row)
    if len(pairs) > len(LETTERS) or any(isinstance(text, list | dict) for _, text in pairs):
        raise InputError(f"Give at most {len(LETTERS)} choices, as a list or in columns A, B, ….")
    return {label(name).upper(): label(text) for name, text in pairs}


def _in_columns(row: Row) -> list[tuple[str, Json]]:
    """Columns such as A, "Option A" or choice_1."""
    cells = {letter: row[letter] for letter in itertools.takewhile(row.__contains__, LETTERS)}
    if len(cells) < 2:
        named = filter(None, map(_OPTION_COLUMN.fullmatch, row))
        cells = {found[1].upper(): row[found[0]] for found in named if found[1] != "s"}
    if len(cells) < 2:
        return []
    pairs = sorted(cells.items(), key=lambda pair: (len(pair[0]), pair[0]))
    while pairs and not label(pairs[-1][1]):
        pairs.pop()
    return pairs


def readings(gold: object, choices: Choices) -> Readings:
    letters, said = LETTERS[: len(choices)], label(gold)
    by_name = dict(zip(choices, letters, strict=True))
    found = {}
    name = said.upper().removeprefix("(").removesuffix(")")
    if name in by_name:
        found["number" if name.isdecimal() else "letter"] = by_name[name]
    elif len(name) == 1 and name in letters:
        found["letter"] = name
    elif _SEVERAL.fullmatch(said) and set(re.findall("[A-Z]", said)) <= set(letters):
        found["letter"] = ",".join(sorted(set(re.findall("[A-Z]", said))))
    if type(gold) is int and 0 <= gold < len(choices):
        found["index"] = letters[gold]
    with_text = [by_name[name] for name, text in choices.items() if text == said]
    if with_text and set(with_text) & set(found.values()):
        found["text"] = next(letter for letter in with_text if letter in found.values())
    elif with_text:
        found["text"] = with_text[0]
    if not found:
        raise InputError(f"The gold {said[:40]!r} is none of the choices. Give its letter.")
    return found


def chosen_letter(gold: object, found: Readings, usual: set[str]) -> str:
    """`usual` has the ways in which every gold of the file can be read."""
    fitting = {way: letter for way, letter in found.items() if way in usual} or found
    if len(set(fitting.values())) > 1:
        meanings = " and ".join(f"the {way} of choice {x}" for way, x in fitting.items())
        raise InputError(
            f"The gold {label(gold)[:40]} is ambiguous: it is {meanings}. Give its letter in "
            "brackets, as in (A)."
        )
    return next(iter(fitting.values()))
