"""What each mechanism of the default learner is worth: the scorecard without it, on the groups that it is meant to help."""

import argparse

from benchmarks import scorecard
from benchmarks.jobs import Record
from benchmarks.report import table

#: By the names in ``variants.OFF``. "suite/Task" is one task of a suite.
JUDGED_ON = {
    "curvature": ["plant"],
    "range-trial": ["placeholder"],
    "fisher-norm": ["plant"],
    "averaging": ["fall"],
    "warm-up": ["cloned"],
    "prior-skill": ["cloned"],
    "late-decay": ["mujoco_200k/Walker2d"],
    "reward-limit": ["glitch"],
    "traces": ["payback"],
    "trace-cuts": ["table"],
    "soap": ["plant"],
    "products": ["plant"],
    "compression": ["runaway"],
    "focus": ["runaway"],
    "level": ["choices/Maintain"],
    "offset": ["plant"],
    "variance-weights": ["mujoco"],
    "recent-steps": ["drift"],
    "age": ["drift"],
    "clocks": ["prize"],
    "signal-share": ["signal"],
    "short-horizon": ["goal"],
    "temperature": ["mujoco"],
    "crowding": ["mujoco_200k/Humanoid"],
    "gentle-start": ["plant"],
    "noise-for-error": ["plant"],
    "wide-start": ["signal"],
    "regret": ["table"],
    "anchor": ["coordination"],
    "search": ["prize"],
    "holding": ["prize"],
    "search-keeps-steps": ["prize"],
    "scout": ["sparse"],
    "hindsight": ["goal"],
    "hindsight-fade": ["goal"],
    "short-hindsight": ["goals/Push"],
    "eventful-steps": ["goals/Push"],
    "ignored-parts": ["goals/parking-v0"],
    "imitation": ["logs"],
    "improvement": ["logs"],
}


def cases_of(name: str, first: int, n_draws: int, n_seeds: int) -> list[Record]:
    group, _, task = name.partition("/")
    return [case for case in scorecard.cases(group, first, n_draws, n_seeds) if case["task"].startswith(task)]


def report(records: list[Record], wanted: dict[tuple[str, str], list[Record]]) -> str:
    """``wanted`` has the cases of each mechanism and group."""
    rows = [["Without", "Group", "Runs", "Change of the score"]]
    for (name, group), cases in wanted.items():
        runs, defaults = (scorecard.runs_of(records, cases, variant) for variant in (name, "default"))
        if difference := scorecard.paired_difference(runs, defaults):
            rows.append([name, group, str(len(runs)), difference])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mechanisms", nargs="*", default=list(JUDGED_ON), help=f"of {', '.join(JUDGED_ON)}")
    scorecard.add_options(parser, n_seeds=3)
    args = parser.parse_args()
    if unknown := set(args.mechanisms) - set(JUDGED_ON):
        parser.error(f"there is no mechanism {unknown.pop()!r}")
    wanted = {
        (name, group): cases_of(group, args.first, args.draws, args.seeds)
        for name in args.mechanisms
        for group in JUDGED_ON[name]
    }
    pairs = [(case, variant) for (name, _), cases in wanted.items() for variant in ("default", name) for case in cases]
    print(report(scorecard.records_after([case | scorecard.marks_of(variant) for case, variant in pairs], args), wanted))


if __name__ == "__main__":
    main()
