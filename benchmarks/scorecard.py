"""
The scorecard, by which each change of the learner is decided. Trains what the results lack, and prints each group's scores.
Given more variants than one, it also prints each one's paired difference from the first.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import variants
from benchmarks.cloning import Clone, fit
from benchmarks.drawn import FAMILIES
from benchmarks.drawn.control import Glitch
from benchmarks.drawn.decisions import Placeholder
from benchmarks.drawn.logs import Logs
from benchmarks.drawn.mixed import InOneBox, Tend
from benchmarks.jobs import RESULTS, Record, learner, read, run_missing, select
from benchmarks.report import table
from benchmarks.suite import SUITES, Task
from benchmarks.training import PEER_BATCH, learn, make_agent, train
from benchmarks.variants import PEERS

GROUPS = [*FAMILIES, "logs", "mujoco", "dm_control"]
DRAWN = FAMILIES | {"glitch": Glitch, "placeholder": Placeholder}
ALL_GROUPS = [*DRAWN, "logs", "cloned", *SUITES]
LIVE_ROUNDS = 4
SOLVED, NO_BETTER = 0.8, 0.05  # scores


def action_of(model: Any, task: Any, packs: bool, obs: Any) -> Any:
    if wrapper := model.get_vec_normalize_env():
        obs = wrapper.normalize_obs(obs)
    if packs:
        return InOneBox(task).action(model.predict(obs, deterministic=True)[0])
    masks = dict(action_masks=task.action_masks()) if hasattr(task, "action_masks") else {}
    return model.predict(obs, deterministic=True, **masks)[0]


def live_scores(model: Any, task: Any) -> list[float]:
    """After each of some rounds of 1,024 steps in the environment."""
    policy = partial(action_of, model, task, False)
    return [round(task.score(policy), 3) for _ in range(LIVE_ROUNDS) if model.learn(1024, reset_num_timesteps=False)]


def run_from_logs(seed: int, variant: str) -> Record:
    """The score is that of ``pretrain``, and ``live`` has those after each 1,024 steps of the environment."""
    logs = Logs(seed)
    task = logs.task
    if variant == "cloning":
        episodes, start = logs.episodes(), time.process_time()
        clone = Clone(task, episodes, seed)
        cost = dict(steps=sum(len(each["rewards"]) for each in episodes), cpu=round(time.process_time() - start, 1))
        return dict(score=round(task.score(clone), 3), **logs.facts, **cost)
    with variants.applied(variant) as settings:
        model = make_agent("CRPN", "", type(task)(seed), seed, **settings)
        model.replay_buffer.add_episodes(logs.episodes())
        start = time.process_time()
        cost = dict(steps=model.pretrain().replay_buffer.size(), cpu=round(time.process_time() - start, 1))
        score, live = round(task.score(partial(action_of, model, task, False)), 3), live_scores(model, task)
    return dict(score=score, controller=round(task.score(logs.rule), 3), live=live, **logs.facts, **cost)


def run_from_a_clone(seed: int, variant: str) -> Record:
    """The policy starts as a copy of a controller. The score is the lowest of those after each 1,024 steps."""
    logs = Logs(seed)
    task, episodes, start = logs.task, logs.episodes(), time.process_time()
    obs = np.concatenate([each["observations"][:-1] for each in episodes])
    with variants.applied(variant) as settings:
        model = make_agent("CRPN", "", type(task)(seed), seed, **settings)
        fit(model.policy, th.as_tensor(obs), th.as_tensor(np.concatenate([each["actions"] for each in episodes])))
        lowest = min(live_scores(model, task))
    return dict(score=lowest, steps=model.num_timesteps, cpu=round(time.process_time() - start, 1))


def run_on_a_draw(family: str, seed: int, variant: str) -> Record:
    task, make = DRAWN[family](seed), partial(DRAWN[family], seed)
    if packs := isinstance(task, Tend) and variant in (*PEERS, "one-box"):
        make = lambda: InOneBox(Tend(seed))  # noqa: E731
    with variants.applied(variant) as settings:
        start, own = time.process_time(), dict(n_steps=PEER_BATCH // task.n_envs) if variant == "PPO" else settings
        model = make_agent(PEERS.get(variant, "CRPN"), family, make_vec_env(make, task.n_envs, seed=seed), seed, **own)
        cost = learn(model, task.steps) | dict(steps=model.num_timesteps, cpu=round(time.process_time() - start, 1))
    return dict(score=round(task.score(partial(action_of, model, task, packs)), 3), **cost)


def agent_for(suite: str, variant: str) -> str:
    return PEERS.get(variant, "CRPN, memory" if suite == "memory" else "CRPN")


def scored(run: Record, marks: Task) -> Record:
    """From a record of ``train``. A long run counts by its last three checkpoints, since one may be lucky."""
    final = round(float(np.mean(run["checkpoints"][-3:] or run["final"])), 2)
    score, cpu = round((final - marks.poor) / (marks.good - marks.poor), 3), max(run["cpu"])
    kept = {name: run[name] for name in ("alarms", "checkpoints", "standing", "speed") if run.get(name, []) != []}
    return dict(score=score, final=final, steps=marks.steps, cpu=cpu, **kept)


def run(group: str, task: str, seed: int, variant: str, learner: str = "") -> Record:
    """``learner`` only marks the record."""
    warnings.simplefilter("ignore")
    if group in DRAWN:
        return run_on_a_draw(group, seed, variant)
    if group not in SUITES:
        return (run_from_logs if group == "logs" else run_from_a_clone)(seed, variant)
    marks = SUITES[group][task]
    with variants.applied(variant) as settings:
        return scored(train(agent_for(group, variant), task, seed, marks.steps, 1, n_eval=marks.n_eval, **settings), marks)


def published() -> list[Record]:
    """The scorecard's own records, and the default learner's runs for the suites' tables."""
    runs = [run for run in read(RESULTS / "training.jsonl") if "learner" in run]
    return read(RESULTS / "scorecard.jsonl") + [
        dict(group=suite, variant="default", **{name: run[name] for name in ("task", "seed", "learner", "commit")})
        | scored(run, marks)
        for suite in SUITES
        for task, marks in SUITES[suite].items()
        for run in select(runs, agent=agent_for(suite, "default"), task=task, steps=marks.steps, n_envs=1)
    ]


def cases(group: str, first: int, n_draws: int, n_seeds: int) -> list[Record]:
    names, count = ([group], n_draws) if group not in SUITES else (SUITES[group], n_seeds)
    return [dict(group=group, task=name, seed=seed) for seed in range(first, first + count) for name in names]


def marks_of(variant: str) -> Record:
    """What tells its records from others. "name@commit" stands for those that another commit made."""
    name, _, commit = variant.partition("@")
    return dict(variant=name) | (dict(commit=commit) if commit else {} if name in PEERS else dict(learner=learner()))


def runs_of(records: list[Record], own: list[Record], variant: str) -> list[Record]:
    """The variant's record of each of those cases that has one."""
    return [run for case in own for run in select(records, **case, **marks_of(variant))[:1]]


def summary(runs: list[Record]) -> list[str]:
    scores, worst = np.array([run["score"] for run in runs]), min(runs, key=lambda run: run["score"])
    return [
        f"{scores.mean():.2f}",
        f"{np.sum(scores >= SOLVED)} of {len(scores)}",
        str(np.sum(scores <= NO_BETTER)),
        str(sum("alarms" in run for run in runs if run["score"] >= SOLVED)),
        f"{worst['score']:.2f} ({worst['task']} {worst['seed']})",
        f"{1e3 * sum(run['cpu'] for run in runs) / sum(run['steps'] for run in runs):.2f}",
    ]


def paired_difference(runs: list[Record], references: list[Record]) -> str:
    """The mean over the draws that both have, and its standard error."""
    pairs = [(run, select(references, task=run["task"], seed=run["seed"])) for run in runs]
    differences = [run["score"] - found[0]["score"] for run, found in pairs if found]
    if len(differences) < 2:
        return ""
    return f"{np.mean(differences):+.3f} ± {np.std(differences, ddof=1) / len(differences) ** 0.5:.3f}"


def report(records: list[Record], wanted: dict[str, list[Record]], names: list[str]) -> str:
    """``wanted`` has each group's cases, and ``names`` the variants."""
    rows = [["Group", "Variant", "Mean", "Solved", "No better than idle", "False alarms", "Worst", "ms a step", "Difference"]]
    drawn = [case for group in wanted if group in FAMILIES for case in wanted[group]]
    for group, own in (wanted | ({"All drawn": drawn} if len(wanted.keys() & FAMILIES) > 1 else {})).items():
        runs = [runs_of(records, own, name) for name in names]
        for name, found in zip(names, runs, strict=True):
            if found:
                rows.append([group, name, *summary(found), paired_difference(found, runs[0]) * (name != names[0])])
    return table(rows)


def add_options(parser: argparse.ArgumentParser, n_seeds: int) -> None:
    parser.add_argument("--first", type=int, default=0, help="the first seed; tune on those under 20,000")
    parser.add_argument("--draws", type=int, default=12, help="of each family")
    parser.add_argument("--seeds", type=int, default=n_seeds, help="for each task of a suite")
    parser.add_argument("--results", type=Path, default=Path("logs/scorecard.jsonl"), help="where new records go")
    parser.add_argument("--no-train", action="store_true", help="report on the runs that are recorded")
    parser.add_argument("--workers", type=int, default=2)


def records_after(jobs: list[Record], args: argparse.Namespace) -> list[Record]:
    """The published records and the user's, once those of the ``jobs`` that neither has have been run."""
    done = published()
    if not args.no_train:
        missing = [job for place, job in enumerate(jobs) if job not in jobs[:place] and not select(done, **job)]
        run_missing(run, missing, args.results, args.workers)
    return [record | dict(commit=record.get("commit", "").rstrip("+")) for record in done + read(args.results)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=variants.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"of {', '.join(ALL_GROUPS)}")
    parser.add_argument("--variants", nargs="+", default=["default"], help="name@commit reads that commit's records")
    parser.add_argument("--tasks", nargs="+", default=[""], help="only those whose names start so")
    add_options(parser, n_seeds=1)
    args = parser.parse_args()
    if unknown := set(args.groups) - set(ALL_GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}")
    wanted = {group: cases(group, args.first, args.draws, args.seeds) for group in args.groups}
    wanted = {group: [case for case in own if case["task"].startswith(tuple(args.tasks))] for group, own in wanted.items()}
    jobs = [case | marks_of(name) for name in args.variants if "@" not in name for own in wanted.values() for case in own]
    jobs = [job for job in jobs if job["variant"] not in (PEERS if job["group"] in ("logs", "cloned") else ["cloning"])]
    print(report(records_after(jobs, args), wanted, args.variants))


if __name__ == "__main__":
    main()
