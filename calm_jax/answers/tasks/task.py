"""A task: its questions, how they are put to a model, and how replies are graded."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from calm_jax._store.digests import digest_of, json_digest
from calm_jax._util.paths import PathLike, as_path, is_file
from calm_jax._util.types import JsonObject
from calm_jax.answers.tasks import frames
from calm_jax.answers.tasks.datasets import DATASETS, Dataset, dataset_name
from calm_jax.answers.tasks.generated import GENERATORS, generate_questions
from calm_jax.answers.tasks.golds import GRADERS, MATHEMATICAL, golds, read_gold
from calm_jax.answers.tasks.grading import Grade, Grader, grade, open_grader
from calm_jax.answers.tasks.questions import Question, Questions, read_questions
from calm_jax.answers.tasks.votes import Ballots
from calm_jax.errors import InputError
from calm_jax.settings.tasks import Prompting
from calm_jax.text.hub_datasets import PREFIX, downloaded
from calm_jax.text.messages import Conversation, Message

TASKS = (*GENERATORS, *DATASETS)
MAX_SHOTS = 32

_DEFAULT_QUESTIONS = 100
_DEFAULT_SHOTS = 4
_PLAIN = Prompting()
_THINK = "Let's think step by step."


@dataclasses.dataclass(frozen=True)
class Task:
    """Questions, with the worked examples that go before each. `open_task` makes one."""

    name: str
    questions: tuple[Question, ...]
    examples: tuple[Question, ...]
    style: str
    grader: str | None  # in place of each question's own

    template: str | None = None
    own_stop: tuple[str, ...] = ()
    for_chat: bool = False
    asks_for_form: bool = False  # of the answer
    left_out: tuple[str, ...] = ()  # ids, for their golds
    solution_tokens: int = 0  # that a worked answer may need, if that is known

    def prompt(self, question: Question) -> str:
        shots = "".join(f"{self._ask(shot)}{self.completion(shot)}\n\n" for shot in self.examples)
        return shots + self._ask(question)

    def messages(self, question: Question) -> Conversation:
        """What a chat model is given. A conversation's last message takes the frame."""
        *earlier, last = question.messages or [Message("user", question.text)]
        return *earlier, Message("user", self.prompt(question._replace(text=last.content)))

    def completion(self, question: Question) -> str:
        """The ideal reply to `prompt(question)`."""
        answer = golds(question.gold)[0]
        has_steps = self.style == "steps"
        if self.asks_for_form:
            ending = f"\n{frames.as_requested(question, answer)}"
            return f"\n{question.solution}{ending}" if has_steps else ending
        return f" {question.solution}\n#### {answer}" if has_steps else f" {answer}"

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
        if self.for_chat or self.asks_for_form or self.template:
            return 2048
        return max(self.solution_tokens, 256)

    @property
    def settings(self) -> JsonObject:
        """What a bank must keep to. The number of questions is not among it, and so can grow."""
        shots = [(shot.text, self.completion(shot)) for shot in self.examples]
        template = self.template and digest_of(self.template, 12)
        optional = {"template": template, "stop": self.own_stop, "for_chat": self.for_chat}
        return {
            "task": self.name,
            "style": self.style,
            "shots": len(self.examples),
            "examples": json_digest(shots, 12),
            "grader": self.grader,
            **{key: value for key, value in optional.items() if value},
        }

    def grade(self, question: Question, text: str) -> Grade:
        if self.grader:
            return self._grader(text, question.gold, question.whole_record())
        return grade(text, question.gold, question.grader)

    def ballots(self, question: Question) -> Ballots:
        """For grouping the answers to `question` as its grader would."""
        own = None
        if self.grader and self.grader not in GRADERS:
            own = functools.partial(self._grader, record=question.whole_record())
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
        plain = f"Question: {question.text}\nAnswer:"
        return f"{plain} {_THINK}" if self.style == "steps" else plain


def open_task(
    task: PathLike,
    questions: int | None = None,
    prompting: Prompting = _PLAIN,
    *,
    seed: int = 0,
    stop: Sequence[str] = (),
    for_chat: bool = False,
    sampled: bool = False,
) -> Task:
    """That many `questions` of one of `TASKS`, of a data set on Hugging Face, or of a file.

    `seed` chooses generated questions, and the examples from a file of them. Without such a file,
    a task's own file gives up its last questions as examples. With `sampled`, the questions are in
    an order that `seed` chooses, so that a few of them are of every subject.

    >>> task = open_task("addition", 2, Prompting(shots=1))
    >>> task.prompt(task.questions[0]).count("Question: What is")
    2
    """
    source = _find(str(task))
    template = None
    if prompting.template:
        template = frames.read_template(prompting.template, prompting.encoding)
    shots = _count_shots(source, prompting)
    if not 0 <= shots <= MAX_SHOTS or (questions is not None and questions < 1):
        raise InputError(f"Ask for at least one question, and for 0 to {MAX_SHOTS} examples.")
    if prompting.grader:
        open_grader(prompting.grader)  # fails now, not after the first attempt

    generator = GENERATORS.get(source.place)
    if generator:
        asked, pool, left_out = _generate(source.name, questions, seed, prompting.grader)
    else:
        asked, pool, left_out = _read(source, prompting, shots, seed)
        if sampled:
            asked = _shuffled(asked, seed)
    if prompting.examples:
        texts = {question.text for question in asked}
        others = source.read(prompting.examples, prompting).readable
        pool = _shuffled([other for other in others if other.text not in texts], seed)

    if len(pool) < shots:
        raise InputError(f"There are {len(pool)} examples apart from the questions. Ask for fewer.")
    if len(asked) < (questions or 1):
        raise InputError(
            f"{source.name} has {len(asked):,} questions besides its examples. Ask for fewer."
        )
    if prompting.style == "steps" and not all(shot.solution for shot in pool[:shots]):
        raise InputError("Step-by-step examples need a 'solution' column. Add it, or use none.")

    for_chat = for_chat or any(question.messages for question in asked)
    # Examples show the form themselves. A plain model may have trained on the bare frame.
    needs_form = for_chat or (source.dataset is not None and source.name != "gsm8k")
    return Task(
        name=source.name,
        questions=tuple(asked[:questions]),
        examples=tuple(pool[:shots]),
        style=prompting.style,
        grader=prompting.grader,
        template=template,
        own_stop=tuple(stop),
        for_chat=for_chat,
        asks_for_form=needs_form and not template and not shots,
        left_out=left_out,
        solution_tokens=generator.solution_tokens if generator else 0,
    )


class _Source(NamedTuple):
    name: str
    place: str  # a file, or hf:…
    dataset: Dataset | None = None

    def read(self, place: PathLike, prompting: Prompting) -> Questions:
        columns = dict(prompting.columns or {})
        if str(place).startswith(PREFIX):
            paths = downloaded(str(place), ("test",))
            if self.dataset:
                columns = self.dataset.columns | columns
        else:
            paths = [as_path(place)]
        return read_questions(paths, self.name, prompting.grader, prompting.encoding, columns)


class _Found(NamedTuple):
    asked: list[Question]
    pool: list[Question]  # for examples
    left_out: tuple[str, ...] = ()


def _find(name: str) -> _Source:
    if name in GENERATORS:
        return _Source(name, name)
    if name != "gsm8k" and is_file(as_path(name)):
        return _Source(as_path(name).name.partition(".")[0], name)
    name = dataset_name(name) or name
    if name in DATASETS:
        return _Source(name, DATASETS[name].name, DATASETS[name])
    if name.startswith(PREFIX):
        return _Source(name, name, Dataset(name, {}))
    raise InputError(
        f"The task {name} is neither a file nor one of {', '.join(TASKS)}, nor hf:OWNER/NAME."
    )


def _count_shots(source: _Source, prompting: Prompting) -> int:
    if prompting.shots is not None:
        return prompting.shots
    has_own = source.place in GENERATORS or source.dataset is DATASETS["gsm8k"]
    return _DEFAULT_SHOTS if prompting.examples or (has_own and not prompting.template) else 0


def _read(source: _Source, prompting: Prompting, shots: int, seed: int) -> _Found:
    asked, left_out = source.read(source.place, prompting)
    if not shots or prompting.examples:
        return _Found(asked, [], left_out)
    if source.dataset and source.dataset.examples:
        pool = source.read(source.dataset.examples, prompting).readable
        return _Found(asked, _shuffled(pool, seed), left_out)
    return _Found(asked[:-shots], asked[-shots:], left_out)


def _generate(name: str, questions: int | None, seed: int, grader: str | None) -> _Found:
    """Room is kept for the most examples, so that their number does not change the questions."""
    count = questions or _DEFAULT_QUESTIONS
    limit = GENERATORS[name].limit
    if count > limit:
        raise InputError(f"{name} has {limit:,} questions. Ask for fewer.")
    drawn = list(itertools.islice(generate_questions(name, seed), MAX_SHOTS + count))
    if grader and ":" not in grader:
        read_gold(golds(drawn[MAX_SHOTS].gold)[0], grader)
    return _Found(asked=drawn[MAX_SHOTS:], pool=drawn[:MAX_SHOTS])


def _shuffled(questions: list[Question], seed: int) -> list[Question]:
    return random.Random(seed).sample(questions, len(questions))
