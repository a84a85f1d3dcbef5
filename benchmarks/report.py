"""Tables and pictures from recorded runs. Intervals are 95% bootstrap intervals over seeds."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.stats import gmean

from benchmarks.jobs import Record, select

N_RESAMPLES = 2000
SMOOTHING = 5  # bins, centred, so that it delays no curve


class Runs(NamedTuple):
    """One agent on one task. The first axis is the seed, or the resample; the second is the hundredth of the run."""

    returns: np.ndarray
    steps: np.ndarray
    final: np.ndarray

    def means(self, rng: np.random.Generator) -> "Runs":
        """Row 0 is the mean over seeds, and the other rows are the means of resamples."""
        n = len(self.final)
        picks = np.vstack([np.arange(n), rng.integers(n, size=(N_RESAMPLES, n))])
        return Runs(*(field[picks].mean(1) for field in self))


def _curve(record: Record) -> tuple[np.ndarray, np.ndarray, float]:
    episodes, returns = np.array(record["episodes"]), np.array(record["returns"])
    bins, seen = np.arange(1, len(episodes) + 1), episodes > 0
    curve = uniform_filter1d(np.interp(bins, bins[seen], returns[seen] / episodes[seen]), SMOOTHING, mode="nearest")
    last_fifth = slice(len(bins) * 4 // 5, None)
    return curve, bins * record["steps"] / len(bins), returns[last_fifth].sum() / episodes[last_fifth].sum()


def _names(records: list[Record], field: str) -> list[str]:
    return list(dict.fromkeys(record[field] for record in records))


def _summaries(records: list[Record]) -> dict[tuple[str, str], Runs]:
    rng = np.random.default_rng(0)
    return {
        (agent, task): Runs(*map(np.array, zip(*map(_curve, select(records, agent=agent, task=task)), strict=True))).means(rng)
        for agent in _names(records, "agent")
        for task in _names(records, "task")
    }


def _interval(values: np.ndarray, digits: int) -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def final_table(records: list[Record]) -> str:
    """The return of deterministic episodes after training, with the worst seed's."""
    records = [each for each in records if "final" in each]
    tasks, rng = _names(records, "task"), np.random.default_rng(0)
    rows = [["", *tasks]]
    for agent in _names(records, "agent"):
        rows.append([agent])
        for finals in (np.array([each["final"] for each in select(records, agent=agent, task=task)]) for task in tasks):
            means = np.append(finals.mean(), rng.choice(finals, (N_RESAMPLES, len(finals))).mean(1)) if len(finals) else None
            rows[-1].append("" if means is None else f"{_interval(means, int(abs(means[0]) < 20))}, worst {finals.min():.0f}")
    return table(rows)


def gait_table(records: list[Record]) -> str:
    """For each of our runs: the return, how it walks, and what it cost."""
    rows = [["Task", "Returns", "Episodes without a fall", "Speed, m/s", "CPU minutes"]]
    for task in _names(records, "task"):
        runs = select(records, agent="CRPN", task=task)
        fields = [("final", ".0f"), ("standing", ".0%"), ("speed", ".1f")]
        cells = [", ".join(format(run[name], style) for run in runs if name in run) for name, style in fields]
        rows.append([task, *cells, f"{np.mean([max(run['cpu']) for run in runs]) / 60:.1f}"])
    return table(rows)


def _return_between(record: Record, first: float, last: float) -> float:
    """Of the training episodes that ended between those steps."""
    bins = slice(*(round(step / record["steps"] * len(record["episodes"])) for step in (first, last)))
    return sum(record["returns"][bins]) / sum(record["episodes"][bins])


def fifths_table(records: list[Record]) -> str:
    """Each run's mean training return in each fifth of its steps, and its return in deterministic episodes at the end."""
    rows = [["", "Seed", *(f"Fifth {fifth}" for fifth in range(1, 6)), "Deterministic"]]
    for run in records:
        returns = (_return_between(run, *span) for span in pairwise(np.linspace(0, run["steps"], 6)))
        rows.append([run["task"], str(run["seed"]), *(f"{each:.0f}" for each in (*returns, run["final"]))])
    return table(rows)


def returns_table(records: list[Record]) -> str:
    """The mean return over the last fifth of training."""
    runs, tasks = _summaries(records), _names(records, "task")
    rows = [["", *tasks]]
    for agent in _names(records, "agent"):
        rows.append([agent, *(_interval(runs[agent, task].final, 0) for task in tasks)])
    return table(rows)


def speedup_table(records: list[Record]) -> str:
    """The steps that a peer's mean curve takes to reach its own final return, over those that ours takes to reach it."""

    def steps_to(runs: Runs, level: np.ndarray) -> np.ndarray:
        reached = runs.returns >= level[:, None]
        return runs.steps[np.arange(len(level)), np.where(reached.any(1), reached.argmax(1), -1)]

    runs, tasks = _summaries(records), _names(records, "task")
    rows = [["Times fewer steps than", *tasks, "Geometric mean"]]
    for peer in _names(records, "agent")[1:]:
        ratios = [
            steps_to(runs[peer, task], runs[peer, task].final) / steps_to(runs["CRPN", task], runs[peer, task].final)
            for task in tasks
        ]
        rows.append([peer, *(f"{ratio[0]:.1f}" for ratio in ratios), _interval(gmean(ratios), 1)])
    return table(rows)


def draw(records: list[Record], path: Path) -> None:
    """Against steps alone: the records are from several machines, so their CPU seconds cannot share an axis."""
    runs, tasks = _summaries(records), _names(records, "task")
    figure, (axes,) = plt.subplots(1, len(tasks), figsize=(3.4 * len(tasks), 3.4), layout="constrained", squeeze=False)
    for (agent, task), summary in runs.items():
        axis, steps = axes[tasks.index(task)], summary.steps[0] / 1000
        low, high = np.percentile(summary.returns[1:], [2.5, 97.5], axis=0)
        (line,) = axis.plot(steps, summary.returns[0], label=agent, linestyle="-" if "CRPN" in agent else "--")
        axis.fill_between(steps, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
        axis.set(title=task, xlabel="Thousand steps")
    axes[0].set(ylabel="Mean episode return")
    axes[-1].legend(fontsize=8, loc="upper left")
    figure.savefig(path, dpi=100)
