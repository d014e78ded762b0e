"""Banks from an OpenAI-compatible server, against a mock on loopback."""

import collections
import contextlib
import http.server
import json
import math
import re
import shutil
import threading
from unittest import mock

import pytest
from helpers import reference, serving

from calm_jax.answers.tasks.task import open_task
from calm_jax.text.thinking import stop_place

KEY = "sk-Zq81vXw4LmPt07RkYb52NcHd"  # made up
OTHER_KEY = "Jf93KsWu61GaEo48TyBi"


def choice(body):
    """Says its seed, so that a row shows which request it came from."""
    text, top = f" {body['seed']}", [("a", math.log(0.5)), ("b", math.log(0.25))]
    if "messages" not in body:
        logprobs = {"token_logprobs": [top[1][1]], "top_logprobs": [dict(top)]}
        return {"text": text, "finish_reason": "stop", "logprobs": logprobs}
    listed = [{"token": token, "logprob": value} for token, value in top]
    return {
        "message": {"content": text, "reasoning_content": "The answer is 0."},
        "finish_reason": "stop",
        "logprobs": {"content": [{**listed[1], "top_logprobs": listed}]},
    }


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("calm_jax.sample.server._FIRST_PAUSE", 0.001)
    tries, ended = collections.Counter(), threading.Event()

    class Mock(http.server.BaseHTTPRequestHandler):
        faults = staticmethod(lambda body, path: [])  # a status or a name, for each try
        rejection = staticmethod(lambda body: None)
        answer = staticmethod(choice)
        error, model, card = f"bad {KEY}", "m", None
        bodies = []  # noqa: RUF012

        def do_GET(self):
            self.send(200 if self.card else 404, {"data": [self.card]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.bodies.append(body | {"key": self.headers["Authorization"]})
            if self.rejection(body):
                return self.send(400, {"error": {"message": self.rejection(body)}})
            faults, place = self.faults(body, self.path), (body["seed"], self.path)
            fault = faults[tries[place]] if tries[place] < len(faults) else None
            tries[place] += 1
            if isinstance(fault, int):
                return self.send(fault, {"error": self.error})
            if fault == "time-out":
                return ended.wait(10)
            aborted = self.answer(body) | {"finish_reason": "abort"}
            choices = {"none": [], "abort": [aborted]}.get(fault, [self.answer(body)])
            reply = {"choices": choices, "model": self.model, "usage": {"prompt_tokens": 100}}
            self.send(200, reply, trickles=fault == "trickle")

        def send(self, status, content, trickles=False):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                for _ in range(200 * trickles):
                    self.wfile.write(b" ")
                    ended.wait(0.02)
                self.wfile.write(json.dumps(content).encode())

    with serving(Mock) as address:
        Mock.url = f"{address}/v1"
        yield Mock
        ended.set()


def command(server, bank, *options):
    task = "--task", "addition", "--questions", 4, "--attempts", 3
    return "sample", server.url, "--served-model", "m", *task, "--out", bank, *options


def records(bank):
    return [json.loads(line) for line in bank.read_text().splitlines()]


def rows(bank):
    return sorted((row["question_id"], row["attempt"], row["text"]) for row in records(bank))


def says(message, end="stop"):
    return staticmethod(lambda body: {"message": message, "finish_reason": end})


@pytest.mark.parametrize("route", [(), ("--chat",)], ids=["completions", "chat"])
def test_no_attempt_is_lost_or_doubled(calm, server, tmp_path, route):
    server.faults = staticmethod(lambda *_: [429, 500, "time-out", "none", "abort"])
    calm(*command(server, tmp_path / "rough.jsonl", "--timeout", 1, "--retries", 9, *route))
    calm(*command(server, tmp_path / "smooth.jsonl", *route))
    assert rows(tmp_path / "rough.jsonl") == rows(tmp_path / "smooth.jsonl")
    assert len({text for *_, text in rows(tmp_path / "rough.jsonl")}) == 12

    row = json.loads((tmp_path / "rough.jsonl").read_text().splitlines()[0])
    signals = row["log_probability"], row["entropy"], row["margin"]
    assert signals == pytest.approx((math.log(0.25), 1.5 * math.log(2), 0.25))
    assert row["answer"] == row["text"].strip() and ("reasoning" in row) == bool(route)
    assert {body["key"] for body in server.bodies} == {f"Bearer {KEY}"}
    assert not any(KEY in file.read_text() for file in tmp_path.iterdir())


def test_a_failed_request_leaves_a_gap_that_the_same_command_fills(calm, server, tmp_path):
    bank = tmp_path / "bank.jsonl"
    calm(*command(server, tmp_path / "whole.jsonl", "--seed", 1, "--questions", 1))
    first = server.bodies[0]["prompt"]
    server.faults = staticmethod(lambda body, _: [503, 503] * (body["prompt"] == first))
    status, _, error = calm.run(*command(server, bank, "--retries", 1))
    assert (status, len(rows(bank))) == (1, 9)
    assert "3 of 12 attempts are still missing" in error and KEY not in error
    assert "unfinished" in str(calm("score", bank)["notes"])
    server.bodies.clear()
    assert (calm(*command(server, bank))["rows"], len(server.bodies)) == (12, 3)


def test_a_server_with_only_the_chat_route(calm, server, tmp_path):
    server.faults = staticmethod(lambda _, path: [404] * 9 * ("chat" not in path))
    options = "--temperature", 0.6, "--request", '{"logprobs": null, "priority": 1}'
    assert calm(*command(server, tmp_path / "a.jsonl", *options))["rows"] == 12
    body = next(body for body in server.bodies if "messages" in body)
    assert (body["temperature"], body["priority"], "logprobs" in body) == (0.6, 1, False)
    assert calm(*command(server, tmp_path / "a.jsonl", *options, "--attempts", 4))["rows"] == 16


@pytest.mark.parametrize("how", ["refused", "forbidden", "filtered"])
def test_questions_that_the_server_will_not_answer_are_counted(calm, server, tmp_path, how):
    task = open_task("addition", 4)
    unwelcome = {task.prompt(question) for question in task.questions[:3]}

    def filtering(body):
        return choice(body) | {"finish_reason": "content_filter"}

    if how == "refused":
        objection = "Too long a question on temperature"
        server.rejection = staticmethod(lambda body: objection * (body["prompt"] in unwelcome))
    elif how == "forbidden":
        server.faults = staticmethod(lambda body, _: [403] * 9 * (body["prompt"] in unwelcome))
    else:
        server.answer = staticmethod(
            lambda body: (filtering if body["prompt"] in unwelcome else choice)(body)
        )
    arguments = command(server, tmp_path / "a.jsonl", "--batch-size", 1)
    result = calm(*arguments)
    assert (result["rows"], result["missing_questions"], result["missing_attempts"]) == (3, 3, 9)
    asked = [body for body in server.bodies if body["prompt"] in unwelcome]
    assert len(asked) == 9 and all("temperature" in body for body in server.bodies)
    assert "lacks 3 of 4 questions" in calm.run(*arguments)[1]


def by_subject(folder):
    """Twenty questions of one subject, twenty of another, and one whose gold cannot be read."""
    questions = [
        {"id": f"q{n}", "question": f"Is it {n}?", "gold": n, "domain": "ab"[n // 20]}
        for n in range(40)
    ]
    questions.append({"id": "odd", "question": "Why?", "gold": "unknown", "domain": "b"})
    (folder / "task.jsonl").write_text("\n".join(map(json.dumps, questions)))
    return "--task", folder / "task.jsonl", "--grader", "number", "--attempts", 1


def test_some_questions_are_a_sample_that_can_grow_in_shards(calm, server, tmp_path):
    task, banks = by_subject(tmp_path), [tmp_path / f"{n}.jsonl" for n in range(2)]
    for count in ("--questions", 21), ("--questions", 30), ():
        for shard, bank in enumerate(banks):
            options = *task, *count, "--shard", f"{shard}/2", "--out", bank
            result = calm("sample", server.url, "--served-model", "m", *options)
        drawn = [row for bank in banks for row in records(bank)]
        assert len(drawn) == len({row["question_id"] for row in drawn}) == (*count, 40, 40)[1]
        assert sum(row["domain"] == "b" for row in drawn) > 1
    [system] = calm("score", *banks)["systems"].values()
    assert result["unreadable_golds"] == system["unreadable_golds"] == 1


def test_shards_divide_the_questions_although_one_began_as_a_trial(calm, server, tmp_path):
    arguments = "sample", server.url, "--served-model", "m", *by_subject(tmp_path)
    banks = [tmp_path / f"{n}.jsonl" for n in range(2)]
    calm(*arguments, "--shard", "0/2", "--out", banks[0], "--questions", 4)
    for shard, bank in enumerate(banks):
        calm(*arguments, "--shard", f"{shard}/2", "--out", bank)
    drawn = [row["question_id"] for bank in banks for row in records(bank)]
    assert sorted(drawn) == sorted(f"q{n}" for n in range(40))


def test_a_bank_that_was_begun_on_the_first_questions_keeps_to_them(calm, server, tmp_path):
    arguments = command(server, tmp_path / "a.jsonl", *by_subject(tmp_path))
    with mock.patch("calm_jax.answers.tasks.task._shuffled", lambda questions, _: questions):
        calm(*arguments)
    record = json.loads((tmp_path / "a.jsonl.settings").read_text())
    del record["sampled"], record["sums"]
    (tmp_path / "a.jsonl.settings").write_text(json.dumps(record))
    calm(*arguments, "--questions", 6)
    assert [row[0] for row in rows(tmp_path / "a.jsonl")] == [f"q{n}" for n in range(6)]


@pytest.mark.parametrize("answered", [0, 5])
def test_a_server_that_refuses_everything_ends_the_command(calm, server, tmp_path, answered):
    server.rejection = staticmethod(lambda body: "No credit" * (len(server.bodies) > answered))
    assert "No credit" in calm.refused(*command(server, tmp_path / "a.jsonl", "--batch-size", 1))
    assert len(rows(tmp_path / "a.jsonl")) == answered


def test_a_server_that_refuses_each_of_the_questions_ends_the_command(calm, server, tmp_path):
    server.rejection = staticmethod(lambda body: "Too long" * (len(body["prompt"]) > 100))
    status, _, error = calm.run(*command(server, tmp_path / "a.jsonl"))
    assert status == 1 and "Too long" in error


def shows_a_part(key, *texts):
    return any(key[n : n + 4] in text for text in texts for n in range(3, len(key) - 3))


def all_output(calm, folder, *arguments):
    status, out, error = calm.run(*arguments)
    return status, [out, error, *(file.read_text() for file in folder.iterdir())]


@pytest.mark.parametrize("ending", ["\r\n", "\r", " "])
def test_white_space_after_a_key_is_dropped(calm, server, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + ending)
    assert calm(*command(server, tmp_path / "a.jsonl"))["rows"] == 12
    assert {body["key"] for body in server.bodies} == {f"Bearer {KEY}"}


@pytest.mark.parametrize("key", [f"{KEY}\nOTHER=1", f"\ufeff{KEY}"])
def test_a_key_that_cannot_be_sent_is_not_shown(calm, server, tmp_path, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    error = calm.refused(*command(server, tmp_path / "a.jsonl"))
    assert "OPENAI_API_KEY" in error and not shows_a_part(KEY, error)


@pytest.mark.parametrize("status", [400, 401, 500])
@pytest.mark.parametrize(
    "echo", [f"{'x' * 260} {KEY}", f"{KEY[:9]}***{KEY[-4:]}"], ids=["at the cut", "masked"]
)
def test_no_part_of_an_echoed_key_is_shown(calm, server, tmp_path, status, echo):
    server.faults, server.error = staticmethod(lambda *_: [status] * 2), echo
    arguments = command(server, tmp_path / "a.jsonl", "--retries", 0)
    ending, texts = all_output(calm, tmp_path, *arguments)
    assert ending and f"status {status}" in texts[1] and not shows_a_part(KEY, *texts)


@pytest.mark.parametrize("field", ["api_key", "customer"])
def test_a_key_in_the_request_is_sent_and_never_kept(calm, server, tmp_path, field):
    request = {"extra": {field: OTHER_KEY}, "effort": "low"}
    server.answer = staticmethod(lambda body: choice(body) | {"text": f"7 {KEY}"})
    arguments = command(server, tmp_path / "a.jsonl", "--request", json.dumps(request))
    texts = all_output(calm, tmp_path, *arguments)[1]
    assert server.bodies[0]["extra"] == request["extra"] and '"effort": "low"' in "".join(texts)
    assert calm(*arguments, "--attempts", 4)["rows"] == 16
    texts.append(calm.refused(*arguments, "--request", "{}"))
    server.faults, server.error = staticmethod(lambda *_: [401]), OTHER_KEY
    texts.append(calm.refused(*arguments, "--attempts", 5))
    assert not shows_a_part(OTHER_KEY, *texts) and not shows_a_part(KEY, *texts)


def test_nothing_is_left_to_the_servers_defaults(calm, server, tmp_path):
    calm(*command(server, tmp_path / "a.jsonl", "--temperature", 0.6, "--top-p", 0.9))
    body = server.bodies[0]
    assert (body["temperature"], body["top_p"], body["top_k"], body["min_p"]) == (0.6, 0.9, -1, 0)
    assert (body["repetition_penalty"], body["repeat_penalty"]) == (1, 1)
    assert (body["presence_penalty"], body["frequency_penalty"]) == (0, 0)
    assert body["watermarking"] is False
    order = [name for name in body["samplers"] if name in body and name != "top_n_sigma"]
    assert order == ["temperature", "top_k", "top_p", "min_p"]


@pytest.mark.parametrize(
    ("engine", "mark"),
    [("vllm", ""), ("sglang", " prompt-unpenalised"), ("llamacpp", " prompt-penalised")],
)
def test_penalties_are_sent_in_each_servers_words(calm, server, tmp_path, engine, mark):
    server.card = {"id": "m", "owned_by": engine}
    flags = "--repetition-penalty", 1.1, "--presence-penalty", 0.5
    result = calm(*command(server, tmp_path / "a.jsonl", *flags))
    assert result["system"] == "m repetition-penalty=1.1 presence-penalty=0.5" + mark
    body = server.bodies[0]
    assert body["repetition_penalty"] == body["repeat_penalty"] == 1.1
    assert body["presence_penalty"] == 0.5 and body["repeat_last_n"] > 100_000


def test_recommended_settings_are_read_here_and_sent(calm, server, tmp_path):
    arguments = command(server, tmp_path / "a.jsonl", "--recommended")
    assert "in place of --recommended" in calm.refused(*arguments)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    server.card = {"id": "m", "root": str(tmp_path)}
    assert calm(*arguments)["system"] == "m T=0.6 top-k=20"
    assert [server.bodies[0][name] for name in ("temperature", "top_k", "top_p")] == [0.6, 20, 1]


@pytest.mark.parametrize("echoes", [False, True])
def test_only_a_neutral_setting_is_left_out_for_a_strict_server(calm, server, tmp_path, echoes):
    known = {"model", "messages", "seed", "temperature", "top_p", "repetition_penalty"}

    def rejection(body):
        unknown = [name for name in body if name not in known]
        return unknown and f"Unknown parameter: '{unknown[0]}'." + f" Input: {body}" * echoes

    server.rejection = staticmethod(rejection)
    options = "--chat", "--temperature", 0.5
    assert calm(*command(server, tmp_path / "a.jsonl", *options))["rows"] == 12
    answered = [body for body in server.bodies if body.keys() <= known | {"key"}]
    assert len(answered) == 12 and all(body.keys() >= known for body in answered)
    error = calm.refused(*command(server, tmp_path / "b.jsonl", *options, "--top-k", 5))
    assert "It rejects top_k" in error


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("model", "m-2025", "m-2026"),
        ("card", {"id": "m", "root": "runs/a/final"}, {"id": "m", "root": "runs/b/final"}),
        ("card", {"id": "x.gguf", "meta": {"size": 8}}, {"id": "x.gguf", "meta": {"size": 4}}),
    ],
)
def test_another_model_is_not_mixed_in(calm, server, tmp_path, name, before, after):
    arguments = command(server, tmp_path / "a.jsonl")
    setattr(server, name, before)
    calm(*arguments)
    setattr(server, name, after)
    assert "choose another --out" in calm.refused(*arguments, "--attempts", 4)
    assert len(rows(tmp_path / "a.jsonl")) == 12
    setattr(server, name, before)
    assert calm(*arguments, "--attempts", 4)["rows"] == 16


def test_a_model_that_thinks_outside_a_chat_gives_its_answer(calm, server, tmp_path):
    def thinking(body):
        a, b = re.findall(r"\d+", body["prompt"])[-2:]
        whole = f"<think>\n{'Hm. ' * 50}\n</think>\n\n{int(a) + int(b)}\nQuestion: What is 1 + 1?"
        text = whole[: body["max_tokens"]]
        if body.get("stop"):
            text = text.partition(body["stop"][0])[0]
        return {"text": text, "finish_reason": "length" if len(text) == 32 else "stop"}

    server.answer, server.card = staticmethod(thinking), {"id": "m", "max_model_len": 1000}
    calm(*command(server, tmp_path / "a.jsonl"))
    assert [row["correct"] for row in records(tmp_path / "a.jsonl")] == [True] * 12
    assert max(body["max_tokens"] for body in server.bodies) <= 1000 - 100


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        ({"content": "7", "reasoning": "Hm."}, ("--thinking", "off"), "--thinking is off"),
        ({"content": "<think>Hm.</think>7"}, ("--thinking", "off"), "--thinking is off"),
        ({"content": None, "reasoning_content": "7"}, ("--chat",), "reasoning parser"),
    ],
)
def test_reasoning_where_none_belongs_is_refused(calm, server, tmp_path, message, options, cause):
    server.answer = says(message)
    assert cause in calm.refused(*command(server, tmp_path / "a.jsonl", *options))
    assert not rows(tmp_path / "a.jsonl")


def test_an_empty_thought_is_no_reasoning(calm, server, tmp_path):
    server.answer = says({"content": "<think>\n\n</think>7"})
    assert calm(*command(server, tmp_path / "a.jsonl", "--thinking", "off"))["rows"] == 12


def test_a_model_that_sometimes_ends_while_thinking_is_wrong_there(calm, server, tmp_path):
    unfinished = {"message": {"content": None, "reasoning": "Hm."}, "finish_reason": "stop"}
    server.answer = staticmethod(lambda b: unfinished if len(server.bodies) <= 2 else choice(b))
    calm(*command(server, tmp_path / "a.jsonl", "--chat", "--batch-size", 1))
    answers = [row["answer"] for row in records(tmp_path / "a.jsonl")]
    assert (len(answers), answers.count(None)) == (12, 2)


@pytest.mark.parametrize(
    ("content", "end", "stored"), [("7 7 7", "repetition", "length"), (None, "stop", "eos")]
)
def test_a_failure_of_the_model_is_a_wrong_attempt(calm, server, tmp_path, content, end, stored):
    server.answer = says({"content": content}, end)
    calm(*command(server, tmp_path / "a.jsonl", "--chat"))
    found = [(r["stop_reason"], r["answer"], r["correct"]) for r in records(tmp_path / "a.jsonl")]
    assert found == [(stored, None, False)] * 12 and len(server.bodies) == 12


def test_a_stand_in_for_a_log_probability_is_missing(calm, server, tmp_path):
    logprobs = {"token_logprobs": [-0.01] * 49 + [-9999.0]}
    server.answer = staticmethod(lambda body: choice(body) | {"logprobs": logprobs})
    calm(*command(server, tmp_path / "a.jsonl"))
    assert {row["log_probability"] for row in records(tmp_path / "a.jsonl")} == {None}


@pytest.mark.parametrize(
    ("owner", "mark", "tag"),
    [("sglang", 0.5, " top-p-first"), ("vllm", None, " min-p-first"), ("llamacpp", None, "")],
)
def test_what_an_engine_does_otherwise_is_marked(calm, server, tmp_path, owner, mark, tag):
    server.card = {"id": "m", "owned_by": owner}
    options = "--temperature", 0.5, "--top-k", 20, "--top-p", 0.9, "--min-p", 0.1
    result = calm(*command(server, tmp_path / "a.jsonl", *options))
    assert result["system"] == "m T=0.5 top-k=20 top-p=0.9 min-p=0.1" + tag
    assert {row.get("signal_temperature") for row in records(tmp_path / "a.jsonl")} == {mark}


def test_a_reply_that_trickles_in_is_cut_off(calm, server, tmp_path):
    server.faults = staticmethod(lambda *_: ["trickle"])
    options = "--timeout", 0.5, "--retries", 0
    status, _, error = calm.run(*command(server, tmp_path / "a.jsonl", *options))
    assert (status, rows(tmp_path / "a.jsonl")) == (1, []) and "--timeout of 0.5 s" in error


@pytest.mark.parametrize("name", ["bank.jsonl", "recommended.jsonl"])
def test_a_bank_of_the_second_release_scores_and_does_not_grow(calm, server, tmp_path, name):
    bank = shutil.copytree(reference("served-bank"), tmp_path / "old") / name
    before = bank.read_bytes()
    [system] = calm("score", bank)["systems"].values()
    assert system["attempts"] == 1
    assert "left penalties" in calm.refused(*command(server, bank, "--questions", 1))
    assert bank.read_bytes() == before and not server.bodies


def test_a_stop_string_before_a_lone_closing_mark_is_part_of_the_thinking():
    assert stop_place("Hm. END</think>\n\n18 END", ["END"]) == len("Hm. END</think>\n\n18 ")


def test_mistakes(calm, server, tmp_path):
    arguments = command(server, tmp_path / "a.jsonl")
    assert "--kv is for our own engine" in calm.refused(*arguments, "--kv", "k4v2")
    assert "cannot set" in calm.refused(*arguments, "--request", '{"temperature": 0.2}')
    server.faults = staticmethod(lambda *_: [401])
    error = calm.refused(*arguments)
    assert "OPENAI_API_KEY" in error and KEY not in error
