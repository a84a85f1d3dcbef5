"""Families of tasks. Each seed draws a new task with a known best policy, so no rule for one task can pay."""

from benchmarks.drawn.base import Drawn
from benchmarks.drawn.control import Fall, Plant, Runaway
from benchmarks.drawn.decisions import Drift, Payback, Signal, Table
from benchmarks.drawn.mixed import Tend
from benchmarks.drawn.reaching import Goal, Prize

FAMILIES: dict[str, type[Drawn]] = {
    family.__name__.lower(): family for family in (Plant, Signal, Table, Prize, Payback, Drift, Fall, Goal, Runaway, Tend)
}
