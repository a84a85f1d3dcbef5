import itertools
import json
import math
import os
import pickle
import signal

import numpy as np
import optuna
import pytest
import torch as th
from optuna.testing import pytest_samplers
from optuna.trial import TrialState, create_trial
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor

from sb3_crpn.tuning import CubicSampler, suggest_simplex
from sb3_crpn.tuning.critic import Critic
from sb3_crpn.tuning.families import Beta, Softmax
from sb3_crpn.tuning.sampler import DRAW_PREFIX
from sb3_crpn.tuning.state import STATE_KEY
from sb3_crpn.tuning.update import Draws, costs_of, estimate
from tests.helpers import ROOT, exit_code, forked

optuna.logging.set_verbosity(optuna.logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore:The value nan")


class TestOptunasOwnCases(
    pytest_samplers.BasicSamplerTestCase, pytest_samplers.RelativeSamplerTestCase, pytest_samplers.SingleOnlySamplerTestCase
):
    @pytest.fixture(
        params=[dict(n_startup_trials=1), dict(batch_size=3, critic=None), dict(batch_size=3, **CubicSampler.PAPER_KWARGS)]
    )
    def sampler(self, request):
        return lambda: CubicSampler(seed=0, **request.param)


def run(objective, n_trials, direction="minimize", storage=None, **kwargs):
    sampler = CubicSampler(**dict(seed=0, critic=None) | kwargs)
    study = optuna.create_study(direction=direction, sampler=sampler, storage=storage, study_name="s", load_if_exists=True)
    study.optimize(objective, n_trials=n_trials, catch=(RuntimeError,))
    return study


def state(study):
    return study._storage.get_study_system_attrs(study._study_id)[STATE_KEY]


def bowl(trial):
    x, rate = trial.suggest_float("x", -5, 5), trial.suggest_float("rate", 1e-6, 1, log=True)
    if trial.suggest_categorical("branch", ["poor", "good"]) == "poor":
        return 3 + trial.suggest_float("unused", 0, 1, step=0.25)
    return abs(x - 2) / 5 + abs(math.log10(rate) + 4) / 3 + abs(trial.suggest_int("n", 0, 40, step=2) - 30) / 20


def test_gradient_and_hessian_match_enumeration_of_a_conditional_space():
    theta, table = th.randn(5, dtype=th.float64), th.randn(3, 2, dtype=th.float64)
    table[0] = table[0, 0].item()  # the first choice of a does not ask for b

    def expected_value(theta):
        return theta[:3].softmax(0) @ table @ theta[3:].softmax(0)

    first, second = np.array(list(itertools.product(range(3), range(2)))).T
    draws = {
        "a": [Draws(theta[:3].numpy(), np.arange(6), first)],
        "b": [Draws(theta[3:].numpy(), np.arange(2, 6), second[2:])],
    }
    costs = 6 * theta[:3].softmax(0)[first] * theta[3:].softmax(0)[second] * table[first, second]
    gradient, hessian = estimate({"a": Softmax(3), "b": Softmax(2)}, draws, costs.numpy())
    np.testing.assert_allclose(gradient, th.autograd.functional.jacobian(expected_value, theta), atol=1e-12)
    np.testing.assert_allclose(hessian, th.autograd.functional.hessian(expected_value, theta), atol=1e-12)


@pytest.mark.parametrize("logarithmic", [False, True])
def test_beta_derivatives_match_autograd(logarithmic):
    theta = th.tensor([0.7, 4.0], dtype=th.float64)

    def log_density(x):
        return th.distributions.Beta(*(x.exp() if logarithmic else x)).log_prob(th.tensor(0.25, dtype=th.float64))

    point = theta.log() if logarithmic else theta
    (score,), hessian = Beta(logarithmic).derivatives(theta.numpy(), np.array([0.25]), np.ones(1))
    np.testing.assert_allclose(score, th.autograd.functional.jacobian(log_density, point), atol=1e-8)
    np.testing.assert_allclose(hessian, th.autograd.functional.hessian(log_density, point), atol=1e-6)


def test_it_learns_a_mixed_conditional_space_in_either_direction():
    down, up = run(bowl, 150), run(lambda trial: -bowl(trial), 150, "maximize")
    values = [trial.value for trial in down.trials]
    assert np.median(values[-30:]) < 0.5 < 1.5 < np.median(values[:10])
    assert values == [-trial.value for trial in up.trials]


def test_simplex_weights_start_uniform_and_are_learned():
    random = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    weights = np.array([suggest_simplex(random.ask(), "w", 4) for _ in range(400)])
    assert weights.min() >= 0 and np.allclose(weights.sum(1), 1)
    assert all(stats.kstest(column, stats.beta(1, 3).cdf).pvalue > 0.01 for column in weights.T)
    target = np.array([0.7, 0.1, 0.2])
    study = run(lambda trial: abs(suggest_simplex(trial, "w", 3) - target).sum(), 120)
    assert suggest_simplex(study.best_trial, "w", 3) == pytest.approx(target, abs=0.03)


@pytest.mark.parametrize("kwargs", [{}, CubicSampler.PAPER_KWARGS])
@pytest.mark.parametrize("outcome", ["fail", "nan", "inf", "prune", "prune with value", "huge"])
def test_the_search_leaves_regions_where_trials_go_bad(outcome, kwargs):
    def objective(trial):
        if trial.suggest_categorical("choice", ["fine", "bad"]) == "fine":
            return 0.0
        if outcome == "prune with value":
            trial.report(1.0, 0)
        if outcome.startswith("prune"):
            raise optuna.TrialPruned
        if outcome == "fail":
            raise RuntimeError
        return {"nan": math.nan, "inf": math.inf, "huge": 1e308}[outcome]

    fine, bad = state(run(objective, 101, **kwargs))["thetas"]["2:choice"]
    assert 1.5 < fine - bad < 4.001


@pytest.mark.parametrize("value", [0.1, math.inf, -math.inf, math.nan])
def test_equal_values_leave_the_distribution_alone(value):
    assert state(run(lambda trial: trial.suggest_float("x", 0, 1) * 0 + value, 21))["thetas"] == {"number:x": [1, 1]}


def test_short_trials_inform_the_update_but_a_pruned_one_never_looks_good():
    def always_pruned(trial):
        trial.report(trial.suggest_float("x", 0, 1), 0)
        raise optuna.TrialPruned

    assert np.mean([trial.params["x"] for trial in run(always_pruned, 80).trials[-10:]]) < 0.15
    trials = [create_trial(value=value) for value in (1, 2, 3)] + [
        create_trial(state=TrialState.PRUNED, value=v) for v in (0, 5)
    ]
    assert costs_of(trials, 1.0).tolist() == [1, 2, 3, 2, 5]


def test_enqueued_and_fixed_values_stay_out_of_the_score():
    study = optuna.create_study(sampler=optuna.samplers.PartialFixedSampler({"fixed": 0.5}, CubicSampler(seed=0, critic=None)))
    for _ in range(11):
        study.enqueue_trial({"enqueued": 0.9})
    study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in ("fixed", "enqueued", "free")), 11)
    assert list(state(study)["thetas"]) == ["number:free"]


def test_hyperband_and_threads_share_one_search():
    def objective(trial):
        trial.report(value := bowl(trial), 1)
        if trial.should_prune():
            raise optuna.TrialPruned
        return value

    study = optuna.create_study(sampler=CubicSampler(seed=0, critic=None), pruner=optuna.pruners.HyperbandPruner(1, 9))
    study.optimize(objective, 60, n_jobs=2)
    assert state(study)["seen"] - len(state(study)["pending"]) == 50


@pytest.mark.parametrize("critic", [None, "gp"])
def test_a_resumed_study_is_the_same_study(critic, tmp_path):
    url = f"sqlite:///{tmp_path}/study.db"
    run(bowl, 14, storage=url, critic=critic)
    resumed, whole = run(bowl, 11, storage=url, critic=critic), run(bowl, 25, critic=critic)
    assert [trial.params for trial in resumed.trials] == [trial.params for trial in whole.trials]
    assert json.loads(json.dumps(state(resumed))) == state(pickle.loads(pickle.dumps(whole)))


def die_in_trial_15(trial):
    x = trial.suggest_float("x", 0, 1)
    if trial.number == 15:
        os.kill(os.getpid(), signal.SIGKILL)
    return x


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_workers_share_a_search_and_survive_one_being_killed(kind, tmp_path):
    def storage():
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/study.db"
        return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{tmp_path}/study.log"))

    optuna.create_study(study_name="s", storage=storage())

    def work():
        optuna.load_study(study_name="s", storage=storage(), sampler=CubicSampler(seed=0, critic=None)).optimize(
            die_in_trial_15, 40
        )

    assert sorted(map(exit_code, [forked(work), forked(work)])) == [-9, 0]
    study = run(lambda trial: trial.suggest_float("x", 0, 1), 20, storage=storage())
    points = [trial.params["x"] for trial in study.trials]
    used = state(study)["seen"] - len(state(study)["pending"])
    assert len(set(points)) == len(points) and np.mean(points[-10:]) < 0.2
    assert 15 in state(study)["pending"] and used % 10 == 0 and used >= len(points) - 11


def test_a_format_1_study_resumes(tmp_path):
    """Never regenerate this file: it stands for what users have stored."""
    (tmp_path / "study.log").write_bytes((ROOT / "tests/data/format_1/study.log").read_bytes())
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    stored = state(optuna.load_study(study_name="s", storage=storage))["thetas"]
    study = run(bowl, 9, storage=storage)
    assert study.trials[12].system_attrs[DRAW_PREFIX + "number:x"][0] == stored["number:x"] != [1, 1]
    assert state(study)["seen"] == 21 and state(study)["thetas"] != stored


def test_a_newer_state_and_bad_settings_are_refused():
    study = run(bowl, 11)
    study._storage.set_study_system_attr(study._study_id, STATE_KEY, {"version": 2})
    with pytest.raises(ValueError, match="Upgrade sb3-crpn"):
        study.optimize(bowl, 1)
    for name, value in dict(batch_size=1, alpha=0, norm="l2", solver="exact", critic="tpe", n_startup_trials=-1).items():
        with pytest.raises(ValueError, match=name):
            CubicSampler(**{name: value})


def test_only_critic_none_turns_the_critic_off():
    plain, spelt_out = run(bowl, 9, critic="auto"), run(bowl, 9, critic="auto", alpha=30, norm="fisher")
    assert [trial.params for trial in spelt_out.trials] == [trial.params for trial in plain.trials]
    for setting in (dict(batch_size=10), dict(normalize_values=True)):
        with pytest.raises(ValueError, match="critic=None"):
            CubicSampler(**setting)


@pytest.mark.parametrize(("critic", "trials"), [("gp", 20), (None, 60)])
@pytest.mark.parametrize("second", [dict(low=0, high=10), dict(low=0.85, high=1.5), dict(low=-5, high=2)], ids=str)
def test_an_edited_range_keeps_what_was_learned_about_the_values(critic, trials, second):
    study = run(lambda trial: abs(trial.suggest_float("x", 0, 1) - 0.9), trials, critic=critic)
    study.sampler = CubicSampler(seed=0, critic=critic)
    study.optimize(lambda trial: abs(trial.suggest_float("x", **second) - 0.9), 10)
    assert np.median([trial.value for trial in study.trials[trials:]]) < 0.1


@pytest.mark.parametrize(("critic", "trials"), [("gp", 30), (None, 80)])
def test_a_range_that_depends_on_another_parameter_is_searched_by_position(critic, trials):
    def objective(trial):
        return abs(trial.suggest_float("x", 0, high := trial.suggest_float("high", 1, 100, log=True)) / high - 0.8)

    assert np.median([trial.value for trial in run(objective, trials, critic=critic).trials[-10:]]) < 0.08


@pytest.mark.parametrize(("critic", "trials"), [("gp", 40), (None, 80)])
@pytest.mark.parametrize("by_function", [False, True])
def test_constraints_steer_the_search(critic, trials, by_function):
    def objective(trial):
        total = trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1)
        if not by_function:
            trial.set_constraint("budget", total - 0.6)
        return total

    function = (lambda trial: [sum(trial.params.values()) - 0.6]) if by_function else None
    study = run(objective, trials, "maximize", critic=critic, constraints_func=function)
    assert np.mean([trial.value <= 0.6 for trial in study.trials[-20:]]) > 0.3 and 0.57 < study.best_value <= 0.6


def test_a_distribution_at_its_narrowest_keeps_its_mean():
    theta = Beta(logarithmic=True).moved(np.array([9900.0, 100.0]), np.ones(2))
    assert theta[0] / theta.sum() == pytest.approx(0.99)


def test_choices_are_still_tried_while_floats_are_polished():
    def objective(trial):
        return sum(trial.suggest_categorical(f"c{i}", range(4)) for i in range(5)) + trial.suggest_float("x", -2, 3) ** 2

    assert len({tuple(trial.params.values())[:5] for trial in run(objective, 60, critic="gp").trials[40:]}) >= 8


def test_too_many_choices_are_refused_at_once():
    with pytest.raises(ValueError, match=r"5,000 choices.*suggest_int"):
        run(lambda trial: trial.suggest_categorical("word", range(5000)), 1)


@pytest.mark.parametrize(("release", "seen"), [("format_2", 25), ("format_3", 27)])
def test_a_study_and_a_pickled_sampler_of_an_earlier_release_go_on(release, seen, tmp_path):
    def objective(trial):
        return (
            (trial.suggest_float("x", 0, 1) - 0.3) ** 2
            + trial.suggest_categorical("c", [0, 1, 2])
            + trial.suggest_int("k", 1, 9) / 10
        )

    (tmp_path / "study.log").write_bytes((ROOT / "tests/data" / release / "study.log").read_bytes())
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    sampler = pickle.loads((ROOT / "tests/data" / release / "sampler.pkl").read_bytes())
    (study := optuna.load_study(study_name="stored", storage=storage, sampler=sampler)).optimize(objective, 15)
    assert state(study)["seen"] == seen and study.best_value < 0.11


def test_the_critic_needs_few_trials_in_either_direction():
    down, up = run(bowl, 40, critic="auto"), run(lambda trial: -bowl(trial), 40, "maximize", critic="auto")
    assert down.best_value < 0.1 and [trial.value for trial in down.trials] == [-trial.value for trial in up.trials]


@pytest.mark.parametrize("trouble", ["fail", "prune", math.inf, 1e300, -1e300, "noise"])
def test_wild_values_do_not_blind_the_critic(trouble):
    rng = np.random.default_rng(0)

    def objective(trial):
        distance = abs(trial.suggest_float("x", 0, 1) - 0.7) + abs(trial.suggest_float("y", 0, 1) - 0.2)
        if trouble == "noise":
            return distance + rng.normal(0, 0.15)
        if trial.number not in (2, 9):
            return distance
        if isinstance(trouble, str):
            raise optuna.TrialPruned if trouble == "prune" else RuntimeError
        return trouble

    last = run(objective, 50, critic="gp").trials[-10:]
    assert np.median([abs(trial.params["x"] - 0.7) + abs(trial.params["y"] - 0.2) for trial in last]) < 0.2


def test_no_setting_is_drawn_twice_by_trials_that_run_at_once_or_in_turn():
    def objective(trial):
        return trial.suggest_int("a", 0, 9) + trial.suggest_categorical("b", range(8))

    study = run(objective, 12, critic="gp")
    for trial in [study.ask() for _ in range(8)]:
        study.sampler = CubicSampler(seed=0)  # as another worker's
        objective(trial)
    settings = [tuple(trial.params.values()) for trial in study.trials]
    assert len(set(settings[5:]) - set(settings[:5])) == 15


def test_the_critic_knows_which_parameters_a_branch_asks_for():
    settings = [{"2:kind": 0, "number:x": 0.3}, {"2:kind": 1, "number:y": 0.6}] * 3
    critic = Critic(settings, np.arange(6.0), np.ones(6, bool))
    np.testing.assert_equal(critic.asked_for(np.array([[0, 0.1, 0.2], [1, 0.1, 0.2]])), [[0, 0.1, np.nan], [1, np.nan, 0.2]])


def test_startup_trials_are_random_and_a_long_study_is_cut_down(monkeypatch):
    sizes, fit = [], GaussianProcessRegressor.fit
    monkeypatch.setattr(GaussianProcessRegressor, "fit", lambda self, x, y: sizes.append(len(x)) or fit(self, x, y))
    study = run(lambda trial: trial.suggest_float("x", 0, 1), 400, critic="gp", n_startup_trials=400)
    assert not sizes and stats.kstest([trial.value for trial in study.trials], "uniform").pvalue > 0.01
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
    assert max(sizes) == 256 and study.trials[-1].value < 0.05


def test_a_format_1_study_resumes_with_the_critic_and_its_pickled_sampler_without(tmp_path):
    (tmp_path / "study.log").write_bytes((ROOT / "tests/data/format_1/study.log").read_bytes())
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    stored = optuna.load_study(study_name="s", storage=storage).best_value
    study = run(bowl, 20, storage=storage, critic="auto")
    assert study.best_value < stored / 2 and state(study)["seen"] == len(study.trials) == 32
    pickled = pickle.loads((ROOT / "tests/data/format_1/sampler.pkl").read_bytes())
    study = optuna.create_study(sampler=pickled)
    study.optimize(bowl, 25)
    assert [trial.value for trial in study.trials] == pytest.approx(
        json.loads((ROOT / "tests/data/format_1/sampler.json").read_text())
    )
