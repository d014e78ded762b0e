"""What stands around a question in its prompt."""

import re

from calm_jax._util.paths import PathLike, as_path, is_file, stamp
from calm_jax.answers.tasks.questions import Question
from calm_jax.errors import InputError
from calm_jax.text.files import naming_faults, open_text

_LONGEST = 2**20  # bytes of a template
# Other braces stay as they are, since prompts are full of LaTeX.
_FIELD = re.compile(r"\{\{ ?(question|problem|choices) ?\}\}|\{(question|problem|choices)\}")
_BOXED = "put your final answer in \\boxed{}."
_REQUESTS = {
    "choice": "end your reply with a line 'Answer: X', where X is the letter of your choice.",
    "exact": "end your reply with a line 'Answer: X', where X is your answer alone.",
}
_ALL_THAT_APPLY = "end your reply with a line 'Answer: X', where X is every letter that applies."


def request(question: Question, steps: bool) -> str:
    """Asks for the form of answer that the question's grader reads."""
    form = _REQUESTS.get(question.grader, _BOXED)
    if question.grader == "choice" and "," in question.gold:
        form = _ALL_THAT_APPLY
    return f"Think step by step, and {form}" if steps else form[0].upper() + form[1:]


def as_requested(question: Question, answer: str) -> str:
    return f"Answer: {answer}" if question.grader in _REQUESTS else f"\\boxed{{{answer}}}"


def read_template(name: PathLike, encoding: str) -> str:
    """Without the line end that an editor adds."""
    path = as_path(name)
    if not is_file(path) or stamp(path)[0] > _LONGEST:
        raise InputError(f"`template` is a text file of at most 1 MiB, and {path} is not.")
    with naming_faults(path, encoding), open_text(path, encoding) as file:
        template = file.read().removesuffix("\n")
    if not _fields(template) - {"choices"}:
        raise InputError(f"{path} has no {{question}}. Write that where the question goes.")
    return template


def filled(template: str, question: Question) -> str:
    """The choices follow the question, unless the template has a place for them."""
    text, choices = question.text, ""
    if "choices" in _fields(template) and question.grader == "choice" and "\nA. " in text:
        text, first, rest = text.rpartition("\nA. ")
        choices = first.lstrip() + rest
    return _FIELD.sub(lambda found: choices if "choices" in found[0] else text, template)


def first_words(template: str) -> str:
    """With which a model that runs on would begin another question."""
    return _FIELD.split(template)[0].strip().partition("\n")[0]


def _fields(template: str) -> set[str]:
    return {first or second for first, second in _FIELD.findall(template)}
