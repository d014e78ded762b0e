"""A model whose success rate and costs are given, on a clock of its own, and its studies."""

import json
import random

import numpy as np
import yaml

from calm_jax._util.paths import as_path
from calm_jax.study.cell import CellRun
from calm_jax.study.grid import read_study
from calm_jax.study.results import Results
from calm_jax.study.run import StudyFolder

BASE = {"memory": 1000, "deadline": 2, "questions": 300, "tuning_questions": 100}
BASE |= {"modes": ["resources"], "attempts": 4}


class Scripted:
    """An attempt takes `rounds` steps, and is right if its first was. Wrong answers all differ."""

    def __init__(
        self, name="", rate=0.5, weights=0, seconds=1.0, per_slot=0.0, rounds=1, text="{}", cut=0
    ):
        self.cut = cut  # of every five attempts
        self.name, self.rate, self.weights, self.rounds, self.text = (
            name,
            rate,
            weights,
            rounds,
            text,
        )
        self.costs, self.now, self.slots, self.resizes = (seconds, per_slot), 0.0, 0, 0

    def clock(self):
        return self.now

    def least_bytes(self, slots):
        return self.weights + 60 * slots

    def resize(self, slots):
        self.resizes += slots != self.slots
        self.slots, self.now = slots, self.now + 1000

    def memory(self):
        return {"weights": self.weights, "cache": 60 * self.slots, "temporaries": 40 * self.slots}

    def ask(self, question):
        self.question, self.running, self.now = question, {}, self.now + 0.25

    def start(self, numbers):
        for number in numbers:
            luck = random.Random(f"{self.name} {self.question.id} {number}").random()
            self.running[number] = (luck < self.rate, 0)
        assert len(self.running) <= self.slots

    def fork(self, parents):
        self.running |= {number: self.running[parent] for number, parent in parents.items()}
        assert len(self.running) <= self.slots

    def drop(self, numbers):
        for number in numbers:
            del self.running[number]

    def advance(self, steps, until_one_ends):
        self.now += self.costs[0] + self.costs[1] * self.slots
        self.running = {n: (is_right, age + 1) for n, (is_right, age) in self.running.items()}
        ended = self.read([n for n, (_, age) in self.running.items() if age == self.rounds])
        self.drop(ended)
        return ended

    def read(self, numbers):
        replies = {}
        for number in numbers:
            is_right, age = self.running[number]
            replies[number] = {
                "text": self.text.format(self.question.gold if is_right else 1000 + number),
                "tokens": age,
                "stop_reason": "length" if number % 5 < self.cut else "eos",
                "seconds": 0.0,
                "log_probability": is_right - 2.0 if self.rounds > 1 else -1.0,
            }
        return replies


def launch(_, cell, model, folder):
    """Takes the place of a process that runs the model at `model`."""
    engine = Scripted(model.name, **json.loads((model / "config.json").read_text()))

    def verify(question, texts):
        engine.now += 0.2 * len(texts)
        return [-float(text) for text in texts]

    verifier = verify if cell.verifies else None
    task = cell.open_task()
    return CellRun(cell, task, engine, folder, verifier, engine.clock).run()


def open_study(folder, scripts, launch=launch, **settings):
    for name, script in scripts.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(script))
    (folder / "study.yaml").write_text(yaml.safe_dump(BASE | {"models": [*scripts]} | settings))
    return StudyFolder(read_study(str(folder / "study.yaml")), as_path(folder / "out"), launch)


def study(folder, scripts, **settings):
    (opened := open_study(folder, scripts, **settings)).run()
    return Results(opened)


def rows(outcome):
    return [json.loads(line) for line in (outcome.folder / "bank.jsonl").read_text().splitlines()]


def assert_near(outcome, rate):
    spread = np.sqrt(rate * (1 - rate) / outcome.tree["questions"])
    assert abs(outcome.delivered.value - rate) <= 3.5 * spread
