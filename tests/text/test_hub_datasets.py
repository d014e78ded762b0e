"""Data sets by name, through Hugging Face's own client and a stand-in for the Hub on loopback.

The layouts are those that the data sets' cards declare.
"""

import hashlib
import http.server
import io
import json
import re
import urllib.parse

import pyarrow as pa
import pytest
from helpers import python, serving
from pyarrow import parquet

COMMIT = "a" * 40


def table(*rows):
    parquet.write_table(pa.Table.from_pylist(list(rows)), file := io.BytesIO())
    return file.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def card(config, folder, *splits):
    files = [{"split": split, "path": f"{folder}/{split}-*"} for split in splits]
    top = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
    return f"---\n{top}\n---\n".encode()


MMLU = {"question_id": 7, "question": "Which?", "options": ["x", "y", "z"], "answer": "C"}
MMLU |= {"answer_index": 2, "cot_content": "", "category": "law", "src": "s"}
MATH = {"problem": "Half?", "solution": "So \\boxed{\\frac12}.", "answer": "\\frac{1}{2}"}
AIME = {"id": 60, "problem": "Walk?", "solution": "…", "answer": "025", "url": "u", "year": "2024"}
HUB = {
    "openai/gsm8k": {
        "README.md": card("main", "main", "train", "test"),
        "main/test-00000-of-00001.parquet": table({"question": "Eggs?", "answer": "So\n#### 18"}),
        "main/train-00000-of-00001.parquet": table(
            *({"question": f"Q{n}?", "answer": f"So\n#### {n}"} for n in range(4))
        ),
    },
    "HuggingFaceH4/MATH-500": {
        "README.md": b"---\nlanguage: [en]\n---\n",
        "test.jsonl": lines(MATH | {"subject": "Algebra", "level": 2, "unique_id": "test/1.json"}),
    },
    "HuggingFaceH4/aime_2024": {
        "README.md": card("default", "data", "train"),
        "data/train-00000-of-00001.parquet": table(AIME),
    },
    "math-ai/aime25": {"test.jsonl": lines({"problem": "Bases?", "answer": 70, "id": "0"})},
    "TIGER-Lab/MMLU-Pro": {
        "README.md": card("default", "data", "test", "validation"),
        "data/test-00000-of-00001.parquet": table(MMLU),
    },
    "someone/odd": {"dev.csv": b"ask,truth\nSum?,4\n"},
    "someone/web": {
        "README.md": card("sample", "sample", "train"),
        **{
            f"sample/train-{part}.parquet": table(
                *({"text": f"Page {n}. " * 9} for n in range(30_000))
            )
            for part in range(3)
        },
    },
}


def with_configs(*configs):
    return f"---\n{json.dumps({'configs': configs})}\n---\n".encode()


# A name, its card's config, the files that `load_dataset_builder` of `datasets` 5.2 takes,
# and the others.
LAYOUTS = [
    ("mini:test", None, ["data/test-00000-of-00001.parquet"],
     ["data/testmini-00000-of-00001.parquet"]),
    ("words:test", None, ["test.jsonl"], ["testmini.jsonl", "contest.jsonl", "train.jsonl"]),
    ("folder/b:test", {"data_dir": "b"}, ["b/test.jsonl"], ["a/test.jsonl", "b/train.jsonl"]),
    ("star/b:train", {"data_files": "d/*.jsonl"}, ["d/1.jsonl"], ["d/old/2.jsonl"]),
    ("stars/b:train", {"data_files": "d/**/*.jsonl"}, ["d/1.jsonl", "d/old/2.jsonl"], ["3.jsonl"]),
    ("val:validation", None, ["val.jsonl.zst"], ["train.jsonl.zst"]),
    ("bare", None, ["a[1].jsonl", "more/b.jsonl"], ["requirements.txt", ".old/c.jsonl"]),
    ("twice:test", None, ["test.parquet"], ["test.csv"]),
]  # fmt: skip
for name, config, taken, others in LAYOUTS:
    files = dict.fromkeys(taken + others, b"x")
    if config:
        files["README.md"] = with_configs({"config_name": "b", **config})
    HUB["layout/" + re.match(r"\w+", name)[0]] = files


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The files whose content has been asked for."""
    asked = set()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            api, repo, rest = re.match(r"(/api)?/datasets/([^/]+/[^/]+)/?(.*)", path).groups()
            files, name, status = HUB.get(repo, {}), rest.split("/", 2)[2:], 200
            entries = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in files.items()
            ]
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            if api:
                is_listing = rest.startswith(("tree", "paths-info"))
                content = json.dumps(entries if is_listing else info).encode()
            else:
                content = files.get(name[0], b"")
                asked.add(name[0])
            if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, content = 206, content[int(span[1]) : int(span[2]) + 1]
            self.send_response(status if files and content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

    with serving(Hub) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield asked


OPEN = """
import json, sys
from calm_jax.answers.tasks.task import open_task
from calm_jax.settings.tasks import Prompting
found = []
for name, reply, columns in json.loads(sys.argv[1]):
    task = open_task(name, None, Prompting(columns=columns), for_chat=True)
    [q] = task.questions
    found.append([task.prompt(q), task.grade(q, reply).correct, task.grade(q, "A. 1").correct])
print(json.dumps(found))
"""


def test_tasks_by_name(fetched):
    cases = [
        ("gsm8k", "18", None),
        ("MATH-500", "\\boxed{0.5}", None),
        ("aime24", "\\boxed{25}", None),
        ("aime_2025", "\\boxed{070}", None),
        ("mmlu-pro", "Answer: C", None),
        ("hf:someone/odd:dev", "4", {"question": "ask", "gold": "truth"}),
    ]
    prompts, right, wrong = zip(*json.loads(python("-c", OPEN, json.dumps(cases))), strict=True)
    assert all(right) and not any(wrong)
    assert prompts[0].count("Question:") == 5
    assert prompts[1] == "Half?\n\nPut your final answer in \\boxed{}."
    assert prompts[4].startswith(
        "Which?\nA. x\nB. y\nC. z\n\nEnd your reply with a line 'Answer: X'"
    )


RESOLVE = """
import json, sys
from calm_jax.text.hub_datasets import downloaded, streamed
def files(name):
    local = [str(path).partition("a" * 40 + "/")[2] for path in downloaded(name, ("test",))]
    if sys.argv[1] == "offline":
        return local
    return [local, [one.file for one in streamed(name, ("train",))]]
print(json.dumps([files(name) for name in sys.argv[2:]]))
"""


def test_the_files_are_those_that_datasets_takes(fetched, monkeypatch):
    names = [f"hf:layout/{name}" for name, *_ in LAYOUTS]
    expected = [taken for _, _, taken, _ in LAYOUTS]
    assert json.loads(python("-c", RESOLVE, "online", *names)) == [[x, x] for x in expected]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert json.loads(python("-c", RESOLVE, "offline", *names)) == expected


CACHED = """
import pytest
from calm_jax import InputError
from calm_jax.text.hub_datasets import downloaded
with pytest.raises(InputError) as refusal:
    downloaded("hf:layout/words", ("test",))
print(refusal.value)
"""


def test_offline_a_cached_split_does_not_stand_in_for_another(fetched, monkeypatch):
    python("-c", RESOLVE, "online", "hf:layout/words:train")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Name one after a colon" in python("-c", CACHED)


def test_a_corpus_is_streamed_up_to_a_number_of_tokens(fetched, data, tmp_path):
    options = "--tokenizer", data, "--max-tokens", 5000, "--out", tmp_path / "data", "--json"
    result = json.loads(python("-m", "calm_jax", "prepare", "hf:someone/web/sample", *options))
    assert 5000 <= result["tokens"] < 5500
    assert "sample/train-2.parquet" not in fetched
    assert not list((tmp_path / "hub").rglob("*.parquet"))
