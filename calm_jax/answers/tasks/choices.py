"""Reads the letters of a multiple-choice answer out of a reply, without seeing the gold.

No rule here tells one letter from another.
"""

import re
import unicodedata

from calm_jax.answers.tasks.numbers import undressed
from calm_jax.answers.tasks.replies import Declared, read_reply

_OPENING = r"[\s*(\[$\"'`:]{0,8}(?i:options? |choices? |选项)?\(?"
_LEADING = re.compile(rf"{_OPENING}([A-Za-z])(?:[):,\]*$\n\"`]|\.(?!\w)|\s*$|(?<=[A-Z]) - \D)")
_LINKS = (
    "because|since|as|which|is|was|and|or|given|for|with|in|by|based|due|here|only|seems|fits"
    "|matches|though|but|so|if|when|that|weil|ist|und|porque|es|car|parce|est|et|perch"
)
# A letter that opens a phrase is a word, as in "A cat" and "I think".
_LETTER = rf"([A-Z])(?![A-Za-z\d'’=^_+/\\]|-\w| [-=+] ?\d| (?!(?:{_LINKS})(?![a-z]))[a-z])"
_EXPLAINED = re.compile(_OPENING + _LETTER)
_PICKS = (
    r"(?i:\b(?:pick|choose|select|go with|(?:option|choice|one|statement) is|answer (?:would|must|"
    r"should) be|answer to th\w++ question is|(?:answers|options|choices) are):?\s"
    r"|选择?|选项[是为])"
)
_PICKED = re.compile(_PICKS + _OPENING + _LETTER)
_CALLED_RIGHT = re.compile(
    r"(?<![\w'’])([A-Z])[)*]{0,3} is (?:the )?(?:correct|right|best) (?:answer|choice|option)"
)
_MARKED = re.compile(r"(?<!\w)\(([A-Za-j])\)|\b(?i:option|choice) ([A-Za-j])\b")
_BETWEEN = r"[)\]*$'\"]{0,4}(?:,? (?:and|&) | ?[,;、和] ?| )[(*$'\"]{0,3}"
_AND_ANOTHER = re.compile(rf"(?:{_BETWEEN}|[)\]*$]{{0,4}},? ?(?:or |/|或)[(*]{{0,3}}){_LETTER}")
_SEVERAL = re.compile(
    rf"{_OPENING}((?:[A-Z]{{1,10}}+|[a-z](?![a-z]))(?:{_BETWEEN}[A-Za-z](?![A-Za-z'’]))*+)"
    rf"(?![a-z'’]| or | (?!(?:{_LINKS}|are)\b)[a-z])"
)


def find_choice(text: str) -> str | None:
    """The letter that `text` declares, picks or opens with, or the only one that its end marks."""
    text, declared = read_reply(text)
    found = next(filter(None, map(_declared_letter, declared)), None)
    if not found:
        text = _plain(text)
        has_parts = "a)" in text[:8] and "b)" in text
        leading = None if has_parts else _LEADING.match(text)
        found = [leading, *_CALLED_RIGHT.finditer(text), *_PICKED.finditer(text)][-1]
    if found:
        return None if _AND_ANOTHER.match(found.string, found.end(1)) else found[1].upper()
    ending = text.rstrip().rpartition("\n")[2]
    if ending[-1:].isalpha() and not _MARKED.search(ending.rpartition(". ")[2]):
        return None  # it breaks off, so the sentences before were no conclusion
    marked = {(first or second).upper() for first, second in _MARKED.findall(ending)}
    return marked.pop() if len(marked) == 1 else None


def find_choices(text: str) -> str | None:
    """All the letters that `text` chooses, in order, as in "A,C"."""
    reply, declared = read_reply(text)
    reply = _plain(reply)
    picks = [reply[pick.end() : pick.end() + 100] for pick in re.finditer(_PICKS, reply)]
    for said in *(_plain(one.text) for one in declared), *reversed(picks), reply:
        word = said.strip(" \n.*")
        found = _SEVERAL.match(word.upper() if re.fullmatch("[a-j]{2,10}", word) else said)
        if found:
            letters = re.findall("[A-Z]", found[1].replace(" and ", " ").upper())
            return ",".join(sorted(set(letters)))
    return find_choice(text)


def declares_several(text: str) -> bool:
    """Tools differ over such a reply: some take its first letter, and we take its last."""
    letters = filter(None, map(_declared_letter, read_reply(text)[1]))
    return len({found[1].upper() for found in letters}) > 1


def _declared_letter(declared: Declared) -> re.Match[str] | None:
    said = _plain(declared.text)
    return _LEADING.match(said) or _EXPLAINED.match(said)


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", undressed(text)).replace("。", ". ")
    return text.replace("{", "").replace("}", "")
