"""A task: its questions, how they are put to a model, and how replies are graded."""

import dataclasses
import functools
import hashlib
import itertools
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

from calm_jax._util.paths import PathLike, as_path, is_file
from calm_jax.answers.tasks import frames
from calm_jax.answers.tasks.datasets import DATASETS, Dataset, dataset_name
from calm_jax.answers.tasks.generated import GENERATORS, generate_questions
from calm_jax.answers.tasks.golds import GRADERS, MATHEMATICAL, golds, read_gold
from calm_jax.answers.tasks.grading import Grade, Grader, grade, open_grader
from calm_jax.answers.tasks.questions import Question, Questions, read_questions
from calm_jax.answers.tasks.votes import Ballots
from calm_jax.errors import InputError
from calm_jax.text.hub_datasets import PREFIX, downloaded

TASKS = (*GENERATORS, *DATASETS)
STYLES = ("direct", "steps")
MAX_SHOTS = 32

_DEFAULT_QUESTIONS, _DEFAULT_SHOTS = 100, 4
_THINK = "Let's think step by step."


@dataclasses.dataclass(frozen=True)
class Task:
    """Questions, with the worked examples that go before each. `open_task` makes one."""

    name: str
    questions: tuple[Question, ...]
    examples: tuple[Question, ...]
    style: str
    grader: str | None  # in place of each question's own

    # A study's folders are named after the repr, so what came later stays out of it.
    template: str | None = dataclasses.field(default=None, repr=False)
    own_stop: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    for_chat: bool = dataclasses.field(default=False, repr=False)
    asks_for_form: bool = dataclasses.field(default=False, repr=False)  # of the answer
    left_out: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # ids, for their golds

    def prompt(self, question: Question) -> str:
        shots = "".join(f"{self._ask(shot)}{self.completion(shot)}\n\n" for shot in self.examples)
        return shots + self._ask(question)

    def completion(self, question: Question) -> str:
        """The ideal reply to `prompt(question)`."""
        answer, has_steps = golds(question.gold)[0], self.style == "steps"
        if self.asks_for_form:
            return (
                f"\n{question.solution}" * has_steps + f"\n{frames.as_requested(question, answer)}"
            )
        return f" {question.solution}\n####" * has_steps + f" {answer}"

    @property
    def _is_one_line(self) -> bool:
        shots = [self.completion(shot) for shot in self.examples]
        return bool(shots) and not self.for_chat and not any("\n" in shot for shot in shots)

    @property
    def stop(self) -> tuple[str, ...]:
        """An attempt ends before the first of these."""
        if self.own_stop or self._is_one_line:
            return self.own_stop or ("\n",)
        if self.for_chat:  # it ends by itself, and may restate the question
            return ()
        opening = frames.first_words(self.template) if self.template else "Question:"
        return (f"\n{opening}",) if opening else ()

    @property
    def max_new_tokens(self) -> int:
        """A default that leaves room for a whole reply, unless the model thinks first."""
        if self._is_one_line:
            return 32
        return 2048 if self.for_chat or self.asks_for_form or self.template else 256

    @property
    def later_settings(self) -> dict[str, Any]:
        """Those that the first release lacked, where they are in use."""
        template = self.template and hashlib.sha256(self.template.encode()).hexdigest()[:12]
        later = {"template": template, "stop": self.own_stop, "for_chat": self.for_chat}
        return {key: value for key, value in later.items() if value}

    @property
    def settings(self) -> dict[str, Any]:
        """What a bank must keep to. The number of questions is not among it, and so can grow."""
        shots = json.dumps([(shot.text, self.completion(shot)) for shot in self.examples])
        return {
            "task": self.name,
            "style": self.style,
            "shots": len(self.examples),
            "examples": hashlib.sha256(shots.encode()).hexdigest()[:12],
            "grader": self.grader,
            **self.later_settings,
        }

    def grade(self, question: Question, text: str) -> Grade:
        if self.grader:
            return self._grader(text, question.gold)
        return grade(text, question.gold, question.grader)

    def ballots(self, question: Question) -> Ballots:
        """For grouping the answers to `question` as its grader would."""
        own = self._grader if self.grader and self.grader not in GRADERS else None
        return Ballots(question.grader in MATHEMATICAL, own)

    @functools.cached_property
    def _grader(self) -> Grader:
        return open_grader(self.grader or "auto")

    def _ask(self, question: Question) -> str:
        if self.template:
            return frames.filled(self.template, question)
        if self.asks_for_form:
            lead = "" if self.for_chat else "Question: "
            return f"{lead}{question.text}\n\n{frames.request(question, self.style == 'steps')}"
        return f"Question: {question.text}\nAnswer:" + f" {_THINK}" * (self.style == "steps")


def open_task(
    task: PathLike,
    questions: int | None = None,
    *,
    seed: int = 0,
    style: str = "direct",
    shots: int | None = None,
    examples: PathLike | None = None,
    grader: str | None = None,
    encoding: str = "utf-8",
    columns: Mapping[str, str] | None = None,
    template: PathLike | None = None,
    stop: Sequence[str] = (),
    for_chat: bool = False,
    sampled: bool = False,
) -> Task:
    """That many `questions` of one of `TASKS`, of a data set on Hugging Face, or of a file.

    `seed` chooses generated questions, and the `shots` examples from the file `examples`. Without
    that file, a task's own file gives up its last questions as examples. With `sampled`, the
    questions are in an order that `seed` chooses, so that a few of them are of every subject.

    >>> task = open_task("addition", 2, shots=1)
    >>> task.prompt(task.questions[0]).count("Question: What is")
    2
    """
    name = str(task)
    if name != "gsm8k" and is_file(as_path(name)):
        dataset = None
    else:
        name = dataset_name(name) or name
        dataset = DATASETS.get(name, Dataset(name, {}) if name.startswith(PREFIX) else None)
    frame = frames.read_template(template, encoding) if template else None
    if style not in STYLES:
        raise InputError(f"A prompt's style is {' or '.join(STYLES)}, not {style}.")
    if shots is None:
        has_own = name in (*GENERATORS, "gsm8k") and not template
        shots = _DEFAULT_SHOTS if has_own or examples else 0
    if not 0 <= shots <= MAX_SHOTS or (questions is not None and questions < 1):
        raise InputError(f"Ask for at least one question, and for 0 to {MAX_SHOTS} examples.")
    if grader:
        open_grader(grader)  # fails now, not after the first attempt

    def read(source: PathLike) -> Questions:
        is_remote = str(source).startswith(PREFIX)
        paths = downloaded(str(source), ("test",)) if is_remote else [as_path(source)]
        mapping = {**(dataset.columns if dataset and is_remote else {}), **(columns or {})}
        return read_questions(paths, name, grader, encoding, mapping)

    pool: list[Question] = []
    left_out: tuple[str, ...] = ()
    if name in GENERATORS:
        pool, asked = _generate(name, questions or _DEFAULT_QUESTIONS, seed)
        if grader and ":" not in grader:
            read_gold(golds(asked[0].gold)[0], grader)
    elif dataset or is_file(path := as_path(name)):
        name = name if dataset else path.name.partition(".")[0]
        asked, left_out = read(dataset.name if dataset else path)
        if shots and not examples and dataset and dataset.examples:
            pool = _shuffled(read(dataset.examples).readable, seed)
        elif shots and not examples:
            asked, pool = asked[:-shots], asked[-shots:]
        if sampled:
            asked = _shuffled(asked, seed)
    else:
        raise InputError(
            f"The task {name} is neither a file nor one of {', '.join(TASKS)}, nor hf:OWNER/NAME."
        )
    if examples:
        texts = {question.text for question in asked}
        pool = _shuffled([q for q in read(examples).readable if q.text not in texts], seed)
    if len(pool) < shots:
        raise InputError(f"There are {len(pool)} examples apart from the questions. Ask for fewer.")
    if len(asked) < (questions or 1):
        raise InputError(
            f"{name} has {len(asked):,} questions besides its examples. Ask for fewer."
        )
    if style == "steps" and not all(shot.solution for shot in pool[:shots]):
        raise InputError("Step-by-step examples need a 'solution' column. Add it, or use none.")
    # Examples show the form themselves. A plain model may have trained on the bare frame.
    asks = not frame and not shots and (for_chat or (bool(dataset) and name != "gsm8k"))
    parts = tuple(asked[:questions]), tuple(pool[:shots]), style, grader
    return Task(name, *parts, frame, tuple(stop), for_chat, asks, left_out)


def _generate(name: str, count: int, seed: int) -> tuple[list[Question], list[Question]]:
    """Room is kept for the most examples, so that their number does not change the questions."""
    if count > (limit := GENERATORS[name].limit):
        raise InputError(f"{name} has {limit:,} questions. Ask for fewer.")
    drawn = list(itertools.islice(generate_questions(name, seed), MAX_SHOTS + count))
    return drawn[:MAX_SHOTS], drawn[MAX_SHOTS:]


def _shuffled(questions: list[Question], seed: int) -> list[Question]:
    return random.Random(seed).sample(questions, len(questions))
