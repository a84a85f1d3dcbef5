"""
Resumable jobs: each finished one is a line of a JSON Lines file, and is never run again. A record has the commit that made
it, and one of our own learner also has that code's fingerprint, so that a changed learner is run again.
"""

import ast
import hashlib
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

RESULTS = Path(__file__).parent / "results"
Record = dict[str, Any]


@cache
def learner() -> str:
    """A fingerprint of the package's code, without its comments and docstrings, and without what no run reads."""
    digest, package = hashlib.sha256(), RESULTS.parents[1] / "sb3_crpn"
    for path in sorted(package.rglob("*.py")):
        if path.parent.name not in ("migrations", "tuning", "zoo"):
            for node in ast.walk(tree := ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = ""
            digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()[:10]


def commit() -> str:
    """With a plus if the package or the benchmarks have changed since."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=RESULTS.parents[1], capture_output=True, text=True).stdout.strip()

    return git("rev-parse", "--short=7", "HEAD") + "+" * bool(git("status", "--porcelain", "sb3_crpn", "benchmarks/*.py"))


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def select(records: Sequence[Record], **fields: Any) -> list[Record]:
    return [record for record in records if fields.items() <= record.items()]


def run_missing(function: Callable[..., Record], jobs: Sequence[Record], path: Path, workers: int) -> list[Record]:
    """Call ``function(**job)``, on one thread, for each job that ``path`` lacks. Return the records of all ``jobs``."""
    done, made_by = read(path), dict(commit=commit())
    missing = [job for job in jobs if not select(done, **job)]
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(function, **job): job for job in missing}
        for future in tqdm(as_completed(futures), total=len(jobs), initial=len(jobs) - len(missing), desc=path.stem):
            if not future.exception():
                with path.open("a") as file:
                    file.write(json.dumps(futures[future] | made_by | future.result(), separators=(",", ":")) + "\n")
    for future, job in futures.items():  # only now, so that one failure loses no other run
        if error := future.exception():
            raise RuntimeError(f"The job {job} failed") from error
    done = read(path)
    return [select(done, **job)[0] for job in jobs]
