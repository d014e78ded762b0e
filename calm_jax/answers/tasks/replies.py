"""Finds the part of a model's text that replies to the question, and what that part declares.

Nothing here sees the gold. Every pattern runs in time linear in the text, and expects lower case.
"""

import json
import re
from typing import NamedTuple

from calm_jax.text.thinking import after_thinking

_BOX_DEPTH = 8
_BOX_CONTENT = r"(?:[^{}\\]++|\\.)*+"
for _ in range(_BOX_DEPTH):
    _BOX_CONTENT = rf"(?:[^{{}}\\]++|\\.|\{{{_BOX_CONTENT}\}})*+"
_BOXED = re.compile(rf"\\(?:boxed|fbox) ?\{{({_BOX_CONTENT})\}}|\\boxed ([^\s${{]++)", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[ $,]|\\[() ]|\\quad|(?:\\text\{ ?)?(?:and|or)(?: ?\})?){1,12}+")
_TAGGED = re.compile(r"<answer>|<\|begin_of_box\|>")
_TAG_END = re.compile(r"</answer>|<\|end_of_box\|>")
_END_TOKEN = re.compile(r"<[|｜][\w▁]++[|｜]>|</s>|<(?:eo[aest]|end\w*+|pad)>", re.IGNORECASE)
_JSON_KEY = re.compile(r"""["'](?:final[_ ]?)?answer["']\s*+:\s*+""", re.IGNORECASE)
_AS_PYTHON_QUOTES = re.compile(r"'([^']*+)'")
_FAREWELL = re.compile(r"(?![^\n]*answer is)[A-Za-z ,'’]++[.!]")
_LATEX_IN_JSON = re.compile(r'\\\\|\\(?!u[0-9a-fA-F]{4}|["n/])')  # whose backslash may be single
_LONGEST_JSON_ANSWER = 2000  # characters

# In English, and in the languages of the multilingual benchmarks.
_ANSWER = (
    "answer|antwort|réponse|respuesta|resposta|risposta|ответ|jibu|答案|答え|정답|คำตอบ|উত্তর|సమాధానం"
)
_IS = r" (?:is|ist|lautet|est|es|é|è|ni)\b|[是为為は은]|คือ"
_RIGHT = r"(?: (?:finale?|corr[eé]c?t{1,2}[ae]))?"
_QUESTION = (
    "question|q|problem|user|human|frage|pregunta|pergunta|domanda|вопрос|задача|swali"
    "|问题|問題|题目|질문|โจทย์|คำถาม|প্রশ্ন|ప్రశ్న"
)
_SAID = re.compile(
    r"(?<!wrong )(?<!incorrect )(?<!checking the )(?<!check the )(?<!check our )"
    rf"(?:{_ANSWER}){_RIGHT}(?:(?:{_IS})\*{{0,2}} ?[:：]?|[*\"]{{0,2}} ?[:：]|】 ?[:：]?)\*{{0,2}}"
    r"\s{0,4}(?:(?<=\n)[-•] )?"
    r"(?=([^\n]{1,400}))"
)
_UNDER_TITLE = re.compile(
    r"\n(?:#{1,6} |\*\*)\*{0,2}(?:final )?answer\*{0,2} ?\n\s{0,4}(?=([^\n]{1,400}))"
)
_LETTER_A = re.compile(r"\na:[ \t]*+([^\n]*)")
_HASHES = re.compile(r"####(?!#)(?! ?(?:step|\d{1,2}[.)] \w))[ \t]*+([^\n]*)")
_SENTENCE_END = re.compile(r"(?i)(?<!\b\w)(?<!\b(?:st|mt|mr|ms|dr|jr|sr|vs))(?<!\bmrs)\. |。")

# What may stand between a box and a later answer.
_RETRACTION = re.compile(
    r"\b(?:wait|actually|oops|sorry|mistake|error|wrong|incorrect|correction|not (?:right|correct)"
    r"|on (?:second thought|reflection)|instead|re(?:calculat|consider|comput)\w*+)\b"
    r"|\bno[,.]|不对|更正"
)
_LONGEST_RETRACTION = 2000  # characters
_IN_PASSING = re.compile(r"\b(?:check\w*+|verif\w++|confirm\w*+|if|unless|otherwise|would)\b")
_JUDGEMENT = re.compile(r"(?:indeed |not |in)?(?:correct|right|wrong|consistent|reasonable|valid)")
_CORRECTED = re.compile(
    r"\b(?:it should(?: actually)? be|it(?: is|['’]s) actually|actually,? it(?: is|['’]s)"
    r"|i meant|correction:|correct (?:value|result|total|number) is"
    r"|so (?:the \w++|it) is(?= \$?-?\d))"
    r" (?=([^\n]{1,400}))"
)

_LABELLED_QUESTION = re.compile(
    rf"\n[ \t]{{0,8}}([*# ]{{0,8}})(?:{_QUESTION})( ?\d{{1,3}})?\*{{0,2}} ?[:：]"
)
_LABELLED_REPLY = re.compile(rf"\n[ \t]{{0,8}}(?:####|(?:{_ANSWER}|a|assistant) ?[:：])")
_GREETING = re.compile(
    r"(?:\s*+(?:sure|ok|okay|alright|certainly|of course|here(?:['’]s| is)|let(?:['’]s| us| me))\b"
    r"(?:(?!answer is)[^\d\n.!:]){0,80}+[.!:]*+)*+\s*+"
)
# A model that doubts its answer has not gone on to another question.
_UNLABELLED_QUESTION = re.compile(
    r"\n(?![ *]{0,4}(?:wait|hmm|but|actually|hold on|let me)\b)"
    r"[^\n\d]*+\d[^\n?]*+(?<!right)(?<!correct)\?[ \t]*+(?=\n|$)"
)
_LONE_VALUE = re.compile(r"[^\w\n]{0,4}(?:\d[\d.,/ ]*+|[a-z])[^\w\n]{0,4}")
_HEADING = re.compile(r"\n#{1,3} ")
_ASKS = re.compile(r"\s*+[^\n?]{0,400}+\?[ \t]*+(?:\n|$)")
_MORE = re.compile(r"\s*+\S")


class Declared(NamedTuple):
    text: str
    boxed: bool = False
    in_passing: bool = False  # as in "to check our answer: 2 × 4 = 8", which undoes no box
    retracts: bool = False  # it follows words that take a box back


def read_reply(text: str) -> tuple[str, list[Declared]]:
    """The reply, which is empty if the thinking never closed, and its answers, the last first."""
    text = "\n" + (after_thinking(text) or "").strip()
    lowered = text.lower()
    if len(lowered) != len(text):  # the two must share their places
        text = lowered
    tags = list(_TAGGED.finditer(lowered)) if "<" in text else ()
    if tags:
        end = _TAG_END.search(lowered, tags[-1].end())
        content = text[tags[-1].end() : end.start() if end else None]
        return _wholly_an_answer(content)
    if "<" in text:
        text, lowered = (_END_TOKEN.sub("\n", one).rstrip() for one in (text, lowered))
    in_json = _json_answer(text) if _ends_in_an_object(text) else None
    return _untagged(text, lowered) if in_json is None else _wholly_an_answer(in_json)


def _wholly_an_answer(content: str) -> tuple[str, list[Declared]]:
    text, declared = _untagged("\n" + content.strip())
    return text, declared or [Declared(text.strip())]


def _ends_in_an_object(text: str) -> bool:
    """A line such as "Hope this helps!" may follow it."""
    before, _, last = text[-200:].rpartition("\n")
    if before.rstrip().endswith(("}", "```")) and _FAREWELL.fullmatch(last):
        return True
    return text.endswith(("}", "```"))


def _json_answer(text: str) -> str | None:
    keys = list(_JSON_KEY.finditer(text)) if '"' in text or "':" in text else []
    if not keys:
        return None
    rest = text[keys[-1].end() :]
    if "\\boxed" in rest.rpartition('"')[2]:  # the reply goes on after the object
        return None
    quoted = _AS_PYTHON_QUOTES.match(rest)
    if quoted:
        return quoted[1]
    try:
        escaped = _LATEX_IN_JSON.sub(r"\\\\", rest[:_LONGEST_JSON_ANSWER])
        value = json.JSONDecoder(parse_float=str).raw_decode(escaped)[0]
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict):
        return None
    entries = value if isinstance(value, list) else [value]
    return ", ".join(str(entry) for entry in entries if entry is not None)


def _untagged(text: str, lowered: str | None = None) -> tuple[str, list[Declared]]:
    lowered = lowered or text.lower()
    if ":" in text or "：" in text:
        lowered = lowered[: _next_question(lowered)]
    found = _declarations(lowered)
    another = _UNLABELLED_QUESTION.search(lowered, found[0].end()) if len(found) > 1 else None
    if another:
        lowered = lowered[: another.start()]
        found = [match for match in found if match.start() < another.start()]
    return text[: len(lowered)], _spelt_out(text, found)[::-1]


def _spelt_out(text: str, found: list[re.Match[str]]) -> list[Declared]:
    """Boxes that stand side by side are one answer, which is a list."""
    declared: list[Declared] = []
    last_box = None
    for match in found:
        said = text[slice(*match.span(match.lastindex or 0))]
        if match.re is not _BOXED:
            declared.append(_in_words(said, match, last_box))
            continue
        if last_box and _BETWEEN_BOXES.fullmatch(match.string, last_box.end(), match.start()):
            before = declared.pop().text
            said = said if said == before else f"{before[-1000:]}, {said}"
        declared.append(Declared(said.strip(), boxed=True))
        last_box = match
    return declared


def _in_words(said: str, match: re.Match[str], last_box: re.Match[str] | None) -> Declared:
    """An answer in words undoes a box if it is final, takes the box back or opens a sentence."""
    if last_box and "\\boxed" in said:  # that box speaks for itself, or was cut off
        return Declared(said, in_passing=True)
    if match.re not in (_SAID, _CORRECTED):
        return Declared(said)
    said, text, start = _SENTENCE_END.split(said, 1)[0], match.string, match.start()
    if text.endswith("final ", 0, start):
        return Declared(said, retracts=True)
    if not last_box:
        return Declared(said, in_passing=True)
    between = text[max(last_box.end(), start - _LONGEST_RETRACTION) : start]
    sentences = re.split(r"[.!?]\s|[\n。]", between)
    if _IN_PASSING.search(sentences[-1]) or _JUDGEMENT.match(said.strip().lower()):
        return Declared(said, in_passing=True)
    retracts = bool(_RETRACTION.search(between))
    opens = len(sentences) > 1 and sentences[-1].strip(" *#") in ("", "the", "the correct")
    return Declared(said, in_passing=not (retracts or opens), retracts=retracts)


def _next_question(text: str) -> int | None:
    """Where the model goes on to a question of its own. It may first restate the one it got."""
    labels = _LABELLED_QUESTION.finditer(text)
    label = next(labels, None)
    if label and _restates(label):
        label = next(labels, None)
    return label.start() if label else None


def _restates(label: re.Match[str]) -> bool:
    """Chat models restate in Markdown. Base models run on in the frame of their examples."""
    before, after = label.string[: label.start()], label.string[label.start() :]
    if _GREETING.fullmatch(before):
        return True
    if label[2] or _declarations(before) or not _declarations(after):
        return False
    return bool(label[1].strip()) or not _LABELLED_REPLY.search(after)


def _declarations(text: str) -> list[re.Match[str]]:
    found: list[re.Match[str]] = []
    if "answer" in text or _might_say(text):
        found += *_SAID.finditer(text), *_UNDER_TITLE.finditer(text)
    if "\na:" in text:
        found += _LETTER_A.finditer(text)
    if "box" in text:
        boxes = list(_BOXED.finditer(text))
        retraction = _RETRACTION.search(text, boxes[-1].end()) if boxes else None
        found += boxes
        if retraction:
            found += _CORRECTED.finditer(text, max(retraction.start(), text.rfind("\n")))
    mark = _closing_mark(text, found) if "####" in text else None
    if mark:
        found = [*(match for match in found if match.start() < mark.start()), mark]
    return sorted(found, key=re.Match.start) if len(found) > 1 else found


def _might_say(text: str) -> bool:
    """Much quicker than `_SAID`, for the ASCII texts that cannot match it."""
    return (
        not text.isascii()
        or "sposta" in text
        or "antwort" in text
        or "respuesta" in text
        or "jibu" in text
    )


def _closing_mark(text: str, others: list[re.Match[str]]) -> re.Match[str] | None:
    """GSM8K's solutions end in "#### 18". Markdown has the same mark, for a heading."""
    marks = list(_HASHES.finditer(text))
    if len(marks) == 1 and not others and marks[0].end() == len(text):  # the usual case
        return marks[0]
    last = max(map(re.Match.end, others), default=0)
    values = [bool(_LONE_VALUE.fullmatch(mark[1])) for mark in marks]
    is_markdown = values.count(False) > 1 or (len(marks) > 0 and _HEADING.search(text))
    for mark, is_value in zip(marks, values, strict=True):
        is_last_word = last <= mark.start() and (is_value or not _MORE.match(text, mark.end()))
        if is_last_word or (not is_markdown and _ASKS.match(text, mark.end())):
            return mark
    return None
