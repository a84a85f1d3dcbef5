"""The real rl_zoo3, driven through our command."""

import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import MagicMock

import gymnasium as gym
import huggingface_hub.errors
import optuna
import pytest
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_crpn import CRPN
from sb3_crpn.zoo import ALGORITHMS, cli
from sb3_crpn.zoo.entries import ZOO_KEYS
from tests.helpers import ROOT, Masked, Toy

pytestmark = pytest.mark.usefixtures("few_states")

IMAGE = gym.spaces.Box(0, 255, (1, 36, 36), "uint8")
RUN = "logs/crpn/CartPole-v1_{}/CartPole-v1.zip"
TRAIN = "train --algo crpn --env CartPole-v1 -n 128 --eval-freq -1 --seed 0"


@pytest.fixture
def zoo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["sb3-crpn", *command.split()])
        cli.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_train_resume_and_enjoy(zoo, algo):
    common, run = f"--algo {algo} --env Pendulum-v1 -f logs", f"logs/{algo}/Pendulum-v1_{{}}/Pendulum-v1.zip"
    small = "-n 128 --eval-freq 64 --eval-episodes 1 --save-freq 64 --hyperparams n_steps:64 n_envs:1 normalize:True"
    zoo(f"train {common} {small} gamma:'auto'")
    zoo(f"train {common} {small} gamma:0.5 --trained-agent {run.format(1)}")
    model = ALGORITHMS[algo].load(run.format(2))
    assert (model._n_updates, model.gamma) == (4, 0.5)
    for flag, file in [("", "Pendulum-v1.zip"), ("--load-best", "best_model"), ("--load-checkpoint 64", "rl_model_64")]:
        output = zoo(f"enjoy {common} --no-render -n 200 {flag}")
        assert file in output and "Mean reward" in output


def test_a_yaml_file_is_read_whatever_its_suffixs_case_and_the_locale(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_zoo3.exp_manager.open", partial(open, encoding="ascii"), raising=False)
    for run, name in enumerate(["mine.YML", "./mine.yaml"], start=1):
        (tmp_path / name).write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 8, n_steps: 8}  # réglé", encoding="utf-8")
        assert name in zoo(f"train --algo crpn --env CartPole-v1 --eval-freq -1 --conf-file {name}")
        assert CRPN.load(RUN.format(run)).num_timesteps == 8


def test_yaml_as_people_type_it_on_training_and_on_resume(zoo, tmp_path):
    text = "CartPole-v1:\n policy: MlpPolicy\n n_timesteps: 2e2\n n_envs: 1e0\n n_steps: 1e2\n"
    text += " alpha: lin_1e4\n target_kl: 1e-2\n learning_rate: 1e-3\n"
    (tmp_path / "mine.yml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command = "train --algo crpn --env CartPole-v1 --eval-freq -1 --conf-file mine.yml"
    zoo(command)
    zoo(f"{command} -i {RUN.format(1)}")
    for model in (CRPN.load(RUN.format(1)), CRPN.load(RUN.format(2))):
        assert (model.num_timesteps, model.n_steps, model.alpha(0.5), model.target_kl, model.learning_rate) == (
            200,
            100,
            5e3,
            0.01,
            1e-3,
        )
    for resume in ("", f"-i {RUN.format(1)}"):
        for typo, meant in [("target_lk", "target_kl"), ("n_env", "n_envs")]:
            with pytest.raises(TypeError, match=f"'{typo}'. Did you mean '{meant}'"):
                zoo(f"{command} {resume} --hyperparams {typo}:1")


@pytest.mark.parametrize(("algo", "sampler"), [("crpn", "tpe"), ("acrpn", "cubic"), ("reinforce", "cubic"), ("a2c", "cubic")])
def test_optimize_and_train_from_a_trial(zoo, algo, sampler):
    common = f"train --algo {algo} --env CartPole-v1 -n 64 --eval-episodes 1 --storage sqlite:///s.db --study-name s"
    common += " --seed 9"
    common += " --hyperparams n_envs:1" * (algo == "a2c")  # its search space has up to 2,048 steps for each
    zoo(f"{common} --optimize --sampler {sampler} --n-trials 2 --n-startup-trials 1 --n-evaluations 1 --no-optim-plots")
    trial = optuna.load_study(study_name="s", storage="sqlite:///s.db").trials[1]
    assert trial.value > 0 and ("sb3_crpn:plan" in trial.system_attrs) == (sampler == "cubic")
    if algo in ALGORITHMS:
        zoo(f"{common} --trial-id 1 --eval-freq -1")
        assert ALGORITHMS[algo].load(f"logs/{algo}/CartPole-v1_2/CartPole-v1.zip").gamma == 1 - trial.params["one_minus_gamma"]


ENTRY = "CartPole-v1:\n  policy: MlpPolicy\n  n_timesteps: 8\n  n_steps: 8\n"


def test_text_in_any_place_or_letter_case_means_what_it_says(zoo, tmp_path):
    lines = [
        "policy_kwargs: {optimizer_kwargs: {eps: 1e-5}, net_arch: [1e1], ortho_init: 'False'}",
        "use_sde: 'False'",
        "n_envs: null",
    ]
    lines += ["critic: Value", "gae_lambda: Auto", "target_kl: NONE", "normalize: 'false'", "ent_coef: lin_1e-2"]
    (tmp_path / "mine.yml").write_text(ENTRY + "".join(f"  {line}\n" for line in lines))
    zoo("train --algo crpn --env CartPole-v1 --eval-freq -1 --conf-file mine.yml")
    model = CRPN.load(RUN.format(1))
    assert model.policy_kwargs == dict(optimizer_kwargs=dict(eps=1e-5), net_arch=[10], ortho_init=False)
    assert (model.n_envs, model.gae_lambda, model.target_kl, model.ent_coef(0.5)) == (1, 0.92, None, 0.005)
    assert "Mean reward" in zoo("enjoy --algo crpn --env CartPole-v1 -f logs --no-render -n 200")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"{ENTRY}  {key}: 1", f"'{key}'.*--{key}") for key in ("seed", "device", "verbose")),
        (ENTRY.replace("CartPole", "cartpole") + ENTRY.replace("CartPole-v1", "default"), "'cartpole-v1'.*'CartPole-v1'"),
        (ENTRY.replace("  n_timesteps: 8\n", ""), "no n_timesteps"),
        *((ENTRY.replace("policy: MlpPolicy", line), "key 'policy'") for line in ("", "policy:", "policy: MlpPolicy.")),
        *((text, "no settings for CartPole-v1") for text in ("", "CartPole-v1:\npolicy: MlpPolicy")),
        (f"{ENTRY}  policy_kwargs: {{activation_fn: nn.ReLU}}", "'activation_fn'"),
    ],
)
def test_an_entry_that_cannot_be_obeyed_names_its_key(zoo, text, message, tmp_path):
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        zoo("train --algo crpn --env CartPole-v1 --conf-file mine.yml")


def test_tasks_with_no_entry_of_their_own(zoo, monkeypatch):
    def AtariEnv():
        return Toy(IMAGE, gym.spaces.Discrete(2))

    def dictionary():
        return Toy(gym.spaces.Dict(a=gym.spaces.Discrete(2)))

    for name, maker, policy in [("Pong0.5-v0", AtariEnv, "CnnPolicy"), ("Dict-v0", dictionary, "MultiInputPolicy")]:
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, maker))
        zoo(f"train --algo acrpn --env {name} -n 4 --eval-freq -1 --hyperparams n_envs:1 n_steps:4 env_wrapper:[]")
        assert type(CRPN.load(f"logs/acrpn/{name}_1/{name}.zip").policy).__name__ == policy
    with pytest.raises(ImportError, match="Use Pusher-v5"):
        zoo("train --algo crpn --env Pusher-v4")


def test_benchmark_evaluates_our_runs(zoo, tmp_path):
    zoo(TRAIN)
    zoo("benchmark --log-dir logs --benchmark-dir results --no-hub -n 300 --num-threads 1")
    assert "|crpn|CartPole-v1|" in (tmp_path / "benchmark.md").read_text()


def test_record_training_starts_our_recorder(zoo, tmp_path, monkeypatch):
    zoo(TRAIN)
    started = []
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "call", lambda arguments: started.append(arguments) or 0)
    monkeypatch.setattr("os.system", lambda command: open("videos/tmp.txt", "a").close())
    zoo("record_training --algo crpn --env CartPole-v1 -f logs -o videos")
    assert [arguments[:4] for arguments in started] == [[sys.executable, "-m", "sb3_crpn.zoo.cli", "record_video"]]
    with pytest.raises(SystemExit, match="unquoted"):
        zoo("record_training --algo crpn --env CartPole-v1 -f logs -o a;b")


def test_a_run_goes_to_a_stand_in_for_the_hub_and_back(zoo, tmp_path, monkeypatch):
    class Folder:
        def create_repo(self, repo_id, **_):
            (tmp_path / "remote" / repo_id).mkdir(parents=True)

        def snapshot_download(self, repo_id, local_dir):
            shutil.copytree(tmp_path / "remote" / repo_id, local_dir)

        def upload_folder(self, repo_id, folder_path, **_):
            shutil.copytree(folder_path, tmp_path / "remote" / repo_id, dirs_exist_ok=True)

    outage = True

    def download(repo_id, filename, **_):
        if not (path := tmp_path / "remote" / repo_id / filename).exists():
            if outage:
                raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
            raise huggingface_hub.errors.RemoteEntryNotFoundError(filename, response=MagicMock())
        return str(path)

    monkeypatch.setattr(huggingface_hub, "HfApi", Folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("TRUST_REMOTE_CODE", "True")  # the model is this test's own
    zoo(TRAIN)
    zoo("push_to_hub --algo crpn --env CartPole-v1 -f logs -orga us --no-render")
    assert "sb3-crpn load_from_hub --algo crpn" in (tmp_path / "remote/us/crpn-CartPole-v1/README.md").read_text()
    with pytest.raises(OSError, match="no connection"):
        zoo("load_from_hub --algo crpn --env CartPole-v1 -f fetched -orga us")
    outage = False
    zoo("load_from_hub --algo crpn --env CartPole-v1 -f fetched -orga us")
    assert "Mean reward" in zoo("enjoy --algo crpn --env CartPole-v1 -f fetched --no-render -n 300")


def test_each_critic_has_its_search_space_and_a_stored_study_keeps_its_own(zoo):
    common = "train --algo crpn --env Pendulum-v1 -n 64 --eval-episodes 1 --storage sqlite:///s.db --study-name"
    search = "--optimize --n-trials 1 --n-evaluations 1 --no-optim-plots --seed 9"  # that seed draws a small batch
    zoo(f"{common} new {search}")
    zoo(f"{common} old {search} --hyperparams critic:'value'")
    zoo(f"{common} old {search}")
    new, old = (optuna.load_study(study_name=name, storage="sqlite:///s.db").trials[-1].params for name in ("new", "old"))
    assert "n_critic_updates_pow" in new and "one_minus_gae_lambda" in old.keys() - new.keys()


def test_the_value_critics_entries_are_read_only_when_asked_for(zoo):
    common = "train --algo acrpn --env Humanoid-v4 -n 8 --eval-freq -1 --hyperparams n_envs:1 n_steps:8"
    zoo(f"{common} --conf-file value_critic.yml")
    assert "value_critic.yml" not in zoo(f"{common} critic:'value' -i logs/acrpn/Humanoid-v4_1/Humanoid-v4.zip")
    model = CRPN.load("logs/acrpn/Humanoid-v4_2/Humanoid-v4.zip")
    assert (model.critic, model.gae_lambda, model.alpha) == ("value", 0.65, 0.3)


def test_acrpn_has_crpns_entries_in_a_file_of_its_own():
    crpn, acrpn = (ROOT / f"zoo_hyperparams/{name}.yml" for name in ("crpn", "acrpn"))
    assert not acrpn.is_symlink() and acrpn.read_text() == crpn.read_text()


def test_evaluation_search_and_enjoy_obey_masks(zoo, monkeypatch):
    """An illegal action raises, and in a search it would prune the trial."""
    spec = gym.envs.registration.EnvSpec("Masked-v0", lambda: Masked(gym.spaces.Discrete(4)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    common = "--algo crpn --env Masked-v0 -f logs -n 64"
    zoo(f"train {common} --eval-freq 32 -params n_envs:1 n_steps:32")
    assert "Mean reward" in zoo(f"enjoy {common} --no-render --load-best")
    search = "--optimize --n-trials 1 --n-evaluations 1 --no-optim-plots --seed 9 --storage sqlite:///s.db --study-name s"
    zoo(f"train {common} {search} -params n_episodes:4 n_hessian_episodes:2")
    assert optuna.load_study(study_name="s", storage="sqlite:///s.db").best_value < 0
    with pytest.raises(ValueError, match="action_masks"):
        CRPN.load("logs/crpn/Masked-v0_1/best_model.zip").predict([0.0] * 4)


def test_the_replay_is_saved_and_resumed(zoo):
    common = "train --algo crpn --env Pendulum-v1 -n 32 --eval-freq -1 --save-replay-buffer --hyperparams n_envs:1 n_steps:32"
    zoo(common)
    zoo(f"{common} -i logs/crpn/Pendulum-v1_1/Pendulum-v1.zip")
    model = CRPN("MlpPolicy", "Pendulum-v1")
    model.load_replay_buffer("logs/crpn/Pendulum-v1_2/replay_buffer.pkl")
    assert model.replay_buffer.size() == 64
    with pytest.warns(UserWarning, match="replay"):
        zoo(f"{common} critic:'value' -i logs/crpn/Pendulum-v1_1/Pendulum-v1.zip")


def test_the_zoos_own_algorithms_keep_their_settings(zoo):
    zoo("train --algo ppo --env CartPole-v1 -n 256 --eval-freq -1")
    model = PPO.load("logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    assert model.n_envs == 8 and model.lr_schedule(0.5) == pytest.approx(5e-4)


def test_subprocess_environments_from_the_command_line(tmp_path):
    command = [sys.executable, "-m", "sb3_crpn.zoo.cli", *TRAIN.split(), "--vec-env", "subproc", "-params", "n_envs:2"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert CRPN.load(tmp_path / RUN.format(1)).n_envs == 2


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_plots(zoo, tmp_path):
    for _ in range(2):
        zoo("train --algo crpn --env CartPole-v1 -n 1024 --eval-freq 512 --eval-episodes 1")
    zoo("plot_train -a crpn -e CartPole-v1 -f logs -w 5")
    assert sys.modules["matplotlib.pyplot"].gca().lines
    assert "CRPN" in zoo("all_plots -a crpn -e CartPole-v1 -f logs --no-display -o results")
    assert (tmp_path / "results.pkl").exists()


def test_record_video(zoo, tmp_path):
    pytest.importorskip("pygame", reason="CartPole's renderer")
    zoo(TRAIN)
    zoo("record_video --algo crpn --env CartPole-v1 -f logs -n 5 -o videos --no-render")
    assert [path.stat().st_size > 0 for path in (tmp_path / "videos").glob("*.mp4")] == [True]


def test_the_papers_settings_are_found_by_name(zoo):
    zoo(f"{TRAIN} --conf-file crpn_paper.yml")
    model = CRPN.load(RUN.format(1))
    assert {name: getattr(model, name) for name in CRPN.PAPER_KWARGS} == CRPN.PAPER_KWARGS


@pytest.mark.parametrize("path", sorted((ROOT / "zoo_hyperparams").glob("*.yml")), ids=lambda path: path.name)
def test_every_shipped_entry_builds_a_model(path):
    entries, algorithm = yaml.safe_load(path.read_text()), ALGORITHMS.get(path.stem.removesuffix("_paper"), CRPN)
    for task, entry in entries.items():
        stand_ins = {"default": "Pendulum-v1", "atari": Toy(IMAGE, gym.spaces.Discrete(2)), "parking-v0": BitFlippingEnv(2)}
        assert task in stand_ins or task in gym.registry
        arguments = {key: value for key, value in entry.items() if key not in ZOO_KEYS}
        model = algorithm(env=stand_ins.get(task, "Pendulum-v1"), **arguments)
        if path.stem.endswith("_paper"):
            differing = {name for name, value in algorithm.PAPER_KWARGS.items() if getattr(model, name) != value}
            assert differing <= {"alpha", "learning_rate", "n_episodes"}
    assert path.stem.endswith("_paper") or {"default", "CartPole-v1", "Humanoid-v4", "Humanoid-v5"} <= set(entries)


def test_a_format_1_run_folder_opens(zoo, tmp_path):
    """Never regenerate this folder: it stands for what users have stored."""
    shutil.copytree(ROOT / "tests/data/format_1/zoo", tmp_path / "logs")
    assert "Mean reward" in zoo("enjoy --algo crpn --env CartPole-v1 -f logs --no-render -n 500")
    zoo(f"{TRAIN} -i {RUN.format(1)}")
    assert CRPN.load(RUN.format(2))._n_updates == CRPN.load(RUN.format(1))._n_updates + 1


def test_a_format_2_run_folder_and_study_go_on(zoo, tmp_path):
    shutil.copytree(ROOT / "tests/data/format_2/zoo", tmp_path / "logs")
    shutil.copy(ROOT / "tests/data/format_2/zoo_study.log", tmp_path)
    common, run = "--algo crpn --env Pendulum-v1 -f logs", "logs/crpn/Pendulum-v1_{}/Pendulum-v1.zip"
    assert "Mean reward" in zoo(f"enjoy {common} --no-render -n 200")
    assert "Loading replay" in zoo(f"train {common} -n 8 --eval-freq -1 -i {run.format(1)}")
    assert CRPN.load(run.format(2))._n_updates == 3
    search = "--optimize --n-trials 1 --n-evaluations 1 --eval-episodes 1 --no-optim-plots --seed 9"
    output = zoo(f"train {common} -n 64 {search} --storage zoo_study.log --study-name stored")
    assert "value_critic.yml" in output and "finished trials:  2" in output


def test_a_format_3_run_folder_goes_on(zoo, tmp_path):
    shutil.copytree(ROOT / "tests/data/format_3/zoo", tmp_path / "logs")
    common, run = "--algo crpn --env Pendulum-v1 -f logs", "logs/crpn/Pendulum-v1_{}/Pendulum-v1.zip"
    assert "Mean reward" in zoo(f"enjoy {common} --no-render -n 200")
    assert "Loading replay" in zoo(f"train {common} -n 8 --eval-freq -1 -i {run.format(1)}")
    assert CRPN.load(run.format(2))._n_updates == 2
