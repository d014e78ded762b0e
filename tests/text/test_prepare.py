import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from helpers import shared, write_jsonl
from xopen import xopen

from calm_jax import Tokenizer
from calm_jax.data import prepare, shards, tokenize
from calm_jax.data.shards import Corpus
from calm_jax.text import json_records, readers

TEXTS = ['Café, "au lait";\n\nthen\ttea', "[1] {x} <eos> \u2028 日本語", "=SUM(A1)", "last\n"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(header=("id", "text"), **dialect):
    text = io.StringIO()
    rows = [header, *(list(record.values())[-len(header) :] for record in RECORDS)]
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def parquet():
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), content)
    return content.getvalue()


def zstd(content):
    compressed = io.BytesIO()
    compressed.close = lambda: None
    with xopen(compressed, "wb", format="zst", threads=0) as file:
        file.write(content)
    return compressed.getvalue()


FORMS = {
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "indented.JSON": "\n" + json.dumps(RECORDS, indent=2),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "content.jsonl": LINES.replace('"text"', '"content"'),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": zstd(LINES.encode()),
    "a.jsonl.zstd": zstd(LINES.encode()),
    "titled.csv": "Export, March\n\n" + table(),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "one-column.csv": table(["text"]),
    "excel.csv": "\ufeffMy corpus;\r\n;\r\n"
    + table(["ID", " Text"], delimiter=";").replace("\n", "\r\n")
    + ";\r\n",
    "a.csv.gz": gzip.compress(table().encode()),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    Tokenizer.train([*TEXTS, "a b\n\n  c\n\n"] * 3, 300).save(folder)
    return folder


@pytest.fixture
def command(tmp_path, tokenizer_folder):
    def arguments(name, content, *extra):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        out = "--out", tmp_path / "out"
        return "prepare", tmp_path / name, *out, "--tokenizer", tokenizer_folder, *extra

    return arguments


def stored(folder):
    return Corpus.open(folder / "out").train[:].tolist()


def expected(tokenizer_folder, texts=TEXTS):
    direct = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    direct.encode_special_tokens = True
    return [token for text in texts for token in [*direct.encode(text).ids, 2]]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens(calm, command, tmp_path, tokenizer_folder, name):
    result = calm(*command(name, FORMS[name]))
    assert stored(tmp_path) == expected(tokenizer_folder)
    assert (result["documents"], result["tokens"]) == (4, len(stored(tmp_path)))
    assert stored(tmp_path).count(2) == 4  # the text "<eos>" ends nothing


@pytest.mark.parametrize("name", ["texts", "texts/*.txt"])
def test_a_folder_of_text_files(calm, command, tmp_path, tokenizer_folder, name):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / ".DS_Store").write_bytes(b"\0\xff")
    for i, text in enumerate(TEXTS):
        (tmp_path / "texts" / f"{i}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    calm(*command(name, None))
    assert stored(tmp_path) == expected(tokenizer_folder)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_need_the_option(calm, command, tmp_path, tokenizer_folder, encoding):
    arguments = command("old.txt", TEXTS[0].encode(encoding))
    error = calm.refused(*arguments)
    assert "old.txt" in error and "--encoding" in error
    calm(*arguments, "--encoding", encoding)
    assert stored(tmp_path) == expected(tokenizer_folder, TEXTS[:1])


def test_an_unknown_field_is_named(calm, command, tmp_path, tokenizer_folder):
    arguments = command("a.jsonl", LINES.replace('"text"', '"story"'))
    error = calm.refused(*arguments)
    assert all(word in error for word in ("a.jsonl, line 1", "'story'", "--text-field"))
    calm(*arguments, "--text-field", "story")
    assert stored(tmp_path) == expected(tokenizer_folder)


@pytest.mark.parametrize(
    "line", ['{"text": "cut', '{"id": 3}', '{"text": 5}', '{"text": "\\ud800"}', "[" * 100_000]
)
def test_broken_records_are_named_or_counted(calm, command, tmp_path, tokenizer_folder, line):
    content = LINES.replace("\n", f'\n{{"text": null}}\n{line}\n', 1)
    arguments = command("a.jsonl", content)
    error = calm.refused(*arguments)
    assert "a.jsonl, line 3" in error and "--skip-broken" in error
    assert calm(*arguments, "--skip-broken")["skipped_as"] == {"empty": 1, "broken": 1}
    assert stored(tmp_path) == expected(tokenizer_folder)


BAD = {
    **{name: (FORMS[name][:-9], "cut off") for name in FORMS if name.startswith("a.jsonl.")},
    "a.parquet": (FORMS["a.parquet"][:-9], "cut off"),
    "plain.jsonl.gz": (LINES, "damaged"),
    "open.json": (json.dumps(RECORDS)[:-1], "ends inside"),
    "mid.json": ('[\n{"text": "a"},\n{"text": oops},\n{"text": "b"}]', "line 3"),
    "quote.csv": ('text\nfine\n"never closed\n', "line 3"),
    "comma.csv": ("text\none, two\n", "needs quotes"),
    "nameless.csv": ("a;b\n1;2\n", "'a', 'b'"),
    "word.csv": ("id,review\n1,good\n2,content\n3,bad\n", "--text-field"),
    "part-0000": (LINES, "looks like JSON Lines"),
    "empty.txt": ("\n", "no text"),
    "missing.txt": (None, "does not exist"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused(calm, command, tmp_path, name):
    content, cause = BAD[name]
    assert cause in calm.refused(*command(name, content))
    assert not shards.MANIFEST.is_in(tmp_path / "out")


def test_a_record_past_the_limit_is_refused(calm, command, monkeypatch):
    monkeypatch.setattr(json_records, "_CHUNK", 16)
    monkeypatch.setattr(json_records, "MAX_RECORD", 100)
    for content in json.dumps({"text": "a" * 999}), json.dumps(["a" * 999]):
        assert "limit" in calm.refused(*command("a.json", content))


@pytest.mark.parametrize("seed", range(10))
def test_json_scanner_agrees_with_json_however_the_file_is_cut(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(json_records, "_CHUNK", int(rng.integers(2, 30)))
    letters = list('ab"\\\n,[]{} é😀')
    records = [
        {"text": "".join(rng.choice(letters, rng.integers(40))), "n": [1.5e10, None, True]}
        for _ in range(20)
    ]
    text = json.dumps(records, indent=[None, 1][seed % 2], ensure_ascii=seed % 3 == 0)
    assert [record for _, record in json_records.json_records(io.StringIO(text))] == records


@pytest.mark.parametrize("name", ["long.txt", "long.jsonl"])
def test_long_documents_in_small_shards(
    calm, command, tmp_path, tokenizer_folder, monkeypatch, name
):
    monkeypatch.setattr(readers, "PIECE", 80)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 100)
    text = "".join(np.random.default_rng(0).choice([*TEXTS, "a b\n\n  c\n\n"], 200))
    result = calm(*command(name, text if name == "long.txt" else json.dumps({"text": text})))
    tokens = expected(tokenizer_folder, [text])
    assert (result["documents"], stored(tmp_path)) == (1, tokens)
    assert len(list(tmp_path.glob("out/train-*.bin"))) > 10
    assert Corpus.open(tmp_path / "out").train[95:420].tolist() == tokens[95:420]


def test_memory_does_not_grow_with_the_corpus(tmp_path, tokenizer_folder, monkeypatch):
    monkeypatch.setattr(tokenize, "_BATCH_CHARACTERS", 2**14)
    peaks = []
    for copies in 4, 40:  # fewer would leave the fixed buffers partly empty
        source = write_jsonl(tmp_path / f"{copies}.jsonl", ["some words " * 100] * 200 * copies)
        tracemalloc.start()
        prepare.prepare(
            [source], tmp_path / str(copies), tokenizer=Tokenizer.open(tokenizer_folder)
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_a_trained_tokenizer_round_trips_and_validation_is_held_out(calm, tmp_path):
    texts = [f"document {i}: {TEXTS[i % 4]}" for i in range(45)]
    calm("prepare", write_jsonl(tmp_path / "a.jsonl", texts), "--out", tmp_path / "out")
    corpus = Corpus.open(tmp_path / "out")
    assert corpus.tokenizer.decode(corpus.valid[:].tolist()) == texts[19] + texts[39]
    del texts[39], texts[19]
    assert corpus.tokenizer.decode(corpus.train[:].tolist()) == "".join(texts)


def test_validation_files_are_left_out_of_training(calm, tmp_path):
    folder = shared("data/python-stdlib")
    options = "--valid", folder / "valid.jsonl.gz", "--tokenizer", folder / "tokenizer.json"
    result = calm("prepare", folder, *options, "--out", tmp_path)
    assert result["train"] == {"documents": 485, "tokens": 2_850_479 + 485}
    assert result["valid"] == {"documents": 30, "tokens": 155_971 + 30}


def test_existing_output_is_never_replaced(calm, command, tmp_path):
    arguments = command("a.jsonl", LINES)
    assert calm(*arguments) == calm(*arguments)
    before = stored(tmp_path)
    assert "other files" in calm.refused(*command("b.txt", "other"))
    assert stored(tmp_path) == before
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    assert "not empty" in calm.refused("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "mine")


def test_missing_special_tokens_are_added(tmp_path):
    bare = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = Tokenizer(bare)
    assert (tokenizer.prefix, tokenizer.eos, tokenizer.pad, tokenizer.vocab_size) == ([], 2, 3, 4)
    tokenizer.save(tmp_path)
    assert Tokenizer.open(tmp_path).fingerprint == tokenizer.fingerprint


def test_a_pad_token_that_is_also_eos_is_not_used_for_padding(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "END": 1}, "a")).save(
        str(tmp_path / "tokenizer.json")
    )
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "END", "pad_token": "END"}')
    tokenizer = Tokenizer.open(tmp_path)
    assert (tokenizer.eos, tokenizer.pad) == (1, 2)


@pytest.fixture
def many_files(tmp_path, tokenizer_folder, monkeypatch):
    monkeypatch.setattr(prepare, "PART_BYTES", 1)
    (tmp_path / "in").mkdir()
    for i in range(5):
        write_jsonl(tmp_path / "in" / f"{i}.jsonl", [f"{i} {j}" for j in range(25)])
    return "prepare", tmp_path / "in", "--tokenizer", tokenizer_folder, "--out"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def test_workers_write_what_one_would(calm, many_files, tmp_path):
    alone = calm(*many_files, tmp_path / "alone")
    left = [
        calm(*many_files, tmp_path / "shared", "--shard", f"{i}/3")["parts_left"] for i in (2, 0)
    ]
    assert left == [4, 2]
    assert "not finished" in calm.refused(
        "train", "tiny-calm", "--data", tmp_path / "shared", "--out", tmp_path / "r"
    )
    assert calm(*many_files, tmp_path / "shared", "--shard", "1/3")["tokens"] == alone["tokens"]
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


def test_a_failed_attempt_keeps_its_finished_parts(calm, many_files, tmp_path):
    broken, out = tmp_path / "in" / "3.jsonl", tmp_path / "resumed"
    good = broken.read_text()
    broken.write_text(good + "oops")
    calm.refused(*many_files, out)
    written = (out / "train-00002-000.bin").stat().st_mtime_ns
    broken.write_text(good)
    calm(*many_files, out)
    assert (out / "train-00002-000.bin").stat().st_mtime_ns == written
    calm(*many_files, tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_tokenizer_trains_on_a_long_word_in_parts():
    """The trainer's time grows with the square of a word's length."""
    word = "a" * 8192
    tokenizer = Tokenizer.train([word], 300)
    ids = tokenizer.encode(word)[1:]
    assert [tokenizer.decode([token]) for token in ids] == ["a" * 1024] * 8
