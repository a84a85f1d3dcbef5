"""Resumable jobs: each finished one is a line of a JSON Lines file, and is never run again."""

import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

RESULTS = Path(__file__).parent / "results"
Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def select(records: Sequence[Record], **fields: Any) -> list[Record]:
    return [record for record in records if fields.items() <= record.items()]


def run_missing(function: Callable[..., Record], jobs: Sequence[Record], path: Path, workers: int) -> list[Record]:
    """Call ``function(**job)``, on one thread, for each job that ``path`` lacks. Return the records of all ``jobs``."""
    done = read(path)
    missing = [job for job in jobs if not select(done, **job)]
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(function, **job): job for job in missing}
        for future in tqdm(as_completed(futures), total=len(jobs), initial=len(jobs) - len(missing), desc=path.stem):
            with path.open("a") as file:
                file.write(json.dumps(futures[future] | future.result(), separators=(",", ":")) + "\n")
    done = read(path)
    return [select(done, **job)[0] for job in jobs]
