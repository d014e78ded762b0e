"""Times `calm score` on a large made-up bank, and reads its peak memory.

python benchmarks/score_bank.py BANK.jsonl|BANK.csv [--rows N] [--attempts N] [--systems N]

JSON Lines gets rows as `calm sample` writes them. CSV gets worked solutions that must be graded.
A bank that exists is used as it is.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_UNGRADED = "system", "question_id", "attempt", "text", "gold", "log_probability"


def _rows(count: int, attempts: int, systems: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for question in range(count // (attempts * systems)):
        a, b, ease = rng.randrange(10**5), rng.randrange(10**5), rng.random()
        for system, attempt in (divmod(n, attempts) for n in range(attempts * systems)):
            answer = a + b + (0 if rng.random() < ease else rng.randint(1, 5))
            yield {
                "format_version": 1,
                "system": f"system-{system}",
                "question_id": f"q{question}",
                "attempt": attempt,
                "question": f"A shop sells {a} pens on Monday and {b} on Tuesday. How many in all?",
                "gold": str(a + b),
                "text": f"On Monday the shop sells {a:,} pens.\nOn Tuesday it sells {b:,} more.\n"
                f"We add the two days, so it sells {a} + {b} = {answer} pens.\n#### {answer}",
                "answer": str(answer),
                "correct": answer == a + b,
                "tokens": rng.choices(range(49152), k=rng.randint(40, 60)),
                "seed": 0,
                "stop_reason": "eos",
                "seconds": rng.random(),
                "log_probability": -rng.random() - 0.2 * (answer != a + b),
                "entropy": rng.random(),
                "margin": rng.random(),
            }


def _write(bank: Path, rows: Iterator[dict[str, Any]]) -> None:
    partial = bank.with_name(f"{bank.name}.partial")
    with partial.open("w", newline="") as file:
        if bank.suffix == ".csv":
            writer = csv.DictWriter(file, _UNGRADED, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    partial.replace(bank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bank", type=Path)
    for name, default in ("--rows", 10**6), ("--attempts", 8), ("--systems", 1):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    if not options.bank.exists():
        _write(options.bank, _rows(options.rows, options.attempts, options.systems))
    command = [sys.executable, "-m", "calm_jax", "score", str(options.bank), "--json"]
    start = time.perf_counter()
    scores = json.loads(subprocess.check_output(command))
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{sum(one['attempts'] for one in scores['systems'].values()):,} rows, "
        f"{options.bank.stat().st_size / 1e6:,.0f} MB: {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak / 1e6:,.0f} MB at the peak"
    )


if __name__ == "__main__":
    main()
