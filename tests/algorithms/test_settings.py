import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_crpn import ACRPN, CRPN, REINFORCE
from sb3_crpn.algorithms import settings
from tests.helpers import ROOT, Toy, logged

pytestmark = pytest.mark.usefixtures("few_states")

SHARED = [
    (dict(learning_rate=0), "learning_rate"),
    (dict(learning_rate=lambda _: -1), "learning_rate"),
    (dict(gamma=float("nan")), "gamma"),
    (dict(gamma=1.1), "gamma"),
    (dict(n_steps=0), "n_steps"),
    (dict(n_steps=1.5), "n_steps"),
    (dict(n_episodes=-2), "n_episodes"),
    (dict(ent_coef=-1), "ent_coef"),
    (dict(normalize_advantage="batch"), "normalize_advantage"),
    (dict(n_steps=8, n_episodes=2), "n_steps and n_episodes"),
    (dict(use_sde=True), "use_sde.*correlated"),
    (dict(clip_range=0.2), "clip_range.*PPO"),
    (dict(noise=0), "noise"),
    (dict(memory=[0.5, 1]), "decay of memory"),
    (dict(tau=0.005), "tau.*SAC"),
    (dict(gama=0.9), "gama.*Did you mean 'gamma'"),
]
CUBIC = [
    (dict(alpha=0), "alpha"),
    (dict(alpha="fast"), "alpha"),
    (dict(target_kl=-1), "target_kl"),
    (dict(momentum=1), "momentum"),
    (dict(solver="newton"), "solver.*newton_cg"),
    (dict(norm="l2"), "norm"),
    (dict(n_hessian_episodes=3), "n_hessian_episodes needs n_episodes"),
    (dict(n_epochs=3), "n_epochs.*n_critic_updates"),
    (dict(buffer_size=1000), "buffer_size.*max_replay_bytes"),
    (dict(gradient_steps=1), "gradient_steps.*n_critic_updates"),
    (dict(train_freq=1), "train_freq.*n_steps"),
    (dict(learning_starts=1), "learning_starts.*target_kl"),
    (dict(solver="dense"), "4096.*lanczos"),
]
CASES = [
    *((algorithm, *case) for algorithm in (CRPN, ACRPN, REINFORCE) for case in SHARED),
    *((algorithm, *case) for algorithm in (CRPN, ACRPN) for case in CUBIC),
    (ACRPN, dict(epsilon=0.1, hessian=None), "epsilon.*hessian"),
    (ACRPN, dict(max_product=1), "Did you mean 'max_products'"),
    (ACRPN, dict(max_products=0), "max_products"),
    (CRPN, dict(epsilon=0.1), "epsilon"),
    (REINFORCE, dict(alpha=1), "alpha"),
]


@pytest.mark.parametrize(("algorithm", "kwargs", "message"), CASES)
def test_a_bad_setting_is_named_at_construction_and_at_load(algorithm, kwargs, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm("MlpPolicy", Toy(), **kwargs)
    algorithm("MlpPolicy", Toy()).save(tmp_path / "model")
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm.load(tmp_path / "model", **kwargs)


def test_numbers_written_as_text_are_read():
    model = CRPN("MlpPolicy", Toy(), alpha="lin_1e4", target_kl="1e-2", n_steps="1e2", learning_rate="1e-3", hessian="None")
    assert (model.alpha(0.5), model.target_kl, model.n_steps, model.learning_rate, model.hessian) == (
        5e3,
        0.01,
        100,
        1e-3,
        None,
    )


@pytest.mark.parametrize("total", [96, 97, 127, 5])
def test_a_schedule_stays_positive_when_the_last_rollout_overshoots(total):
    model = CRPN(
        "MlpPolicy", Toy(), n_steps=32, alpha=LinearSchedule(1e4, 0, 1), target_kl=None, learning_rate=lambda p: p / 1e3
    )
    logs = logged(model, total)
    alphas = [log["train/alpha"] for log in logs]
    assert alphas == sorted(alphas, reverse=True) and alphas[-1] == pytest.approx(1e4 * min(32 / total, 1))
    assert logs[-1]["train/learning_rate"] > 0


@pytest.mark.parametrize(("name", "unit"), [("n_steps", 1), ("n_episodes", 8)])
def test_batch_sizes_follow_their_schedules(algorithm, name, unit):
    model = algorithm("MlpPolicy", Toy(), **{name: lambda progress: (16 if progress > 0.5 else 32) / unit})
    assert len(logged(model, 128)) == 6 and model.num_timesteps == 128


def test_a_schedule_that_turns_bad_is_named():
    with pytest.raises(ValueError, match="alpha at progress_remaining"):
        CRPN("MlpPolicy", Toy(), n_steps=8, alpha=lambda progress: progress - 0.6).learn(32)


def test_every_argument_is_in_the_manual(algorithm):
    manual = (ROOT / "docs/algorithms.md").read_text()
    assert [name for name in settings.argument_names(algorithm) if name[0] != "_" and f"`{name}`" not in manual] == []
