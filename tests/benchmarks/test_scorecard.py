import pytest

from benchmarks import ablation, scorecard, variants
from benchmarks.drawn import Drift
from benchmarks.jobs import learner
from tests.helpers import ROOT


def test_the_report_pairs_draws_and_reads_only_the_wanted_learner():
    def records(scores, **marks):
        return [
            dict(group="plant", task="plant", seed=seed, score=score, cpu=1, steps=1000, **marks) for seed, score in scores
        ]

    found = records(enumerate([1.0, 0.0, 0.8]), variant="default", learner=learner())
    found += records(enumerate([0.0] * 3), variant="default", learner="other")
    found += records([(2, 0.5), (0, 0.9)], variant="default", commit="abc")
    lines = scorecard.report(found, dict(plant=scorecard.cases("plant", 0, 3, 1)), ["default", "default@abc"]).splitlines()
    assert lines[2] == "| plant | default | 0.60 | 2 of 3 | 1 | 0 | 0.00 (plant 1) | 1.00 |  |"
    assert lines[3].endswith("| -0.200 ± 0.100 |")


def test_a_run_is_scored_under_its_variant(monkeypatch, few_states):
    monkeypatch.setattr(Drift, "steps", 512)
    first, changed, again = (
        scorecard.run("drift", "drift", 0, each)["score"] for each in ("default", "recent-steps,gamma=0", "default")
    )
    assert first == again != changed


@pytest.mark.parametrize("name", variants.OFF)
def test_each_switch_names_something_that_exists(name):
    with variants.applied(name) as settings:
        assert settings == {key: value for key, value in variants.OFF[name].items() if "." not in key}


def test_the_ablation_pairs_each_mechanism_with_the_default_on_its_own_group():
    assert set(ablation.JUDGED_ON) == set(variants.OFF)
    assert [name for name in variants.OFF if f"`{name}`" not in (ROOT / "docs/method.md").read_text()] == []
    assert all(ablation.cases_of(group, 0, 1, 1) for groups in ablation.JUDGED_ON.values() for group in groups)
    cases = ablation.cases_of("goals/Push", 0, 12, 2)
    scores = dict(default=[0.9, 0.5], scout=[0.6, 0.4])
    records = [case | scorecard.marks_of(name) | dict(score=scores[name][case["seed"]]) for name in scores for case in cases]
    lines = ablation.report(records, {("scout", "Push"): cases, ("holding", "Push"): cases}).splitlines()
    assert lines[2:] == ["| scout | Push | 2 | -0.200 ± 0.100 |"]
