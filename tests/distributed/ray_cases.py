"""Cases on real Ray. test_isolated.py runs them where no packet can leave the machine."""

import os
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import ray
from gymnasium import spaces
from ray.cluster_utils import Cluster
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.loopback import is_isolated
from sb3_crpn import CRPN
from sb3_crpn.distributed import RayVecEnv
from sb3_crpn.zoo import cli
from tests.helpers import ROOT, Hook, Toy, same, state_of
from tests.test_manual import SNIPPETS

pytestmark = pytest.mark.skipif(not is_isolated(), reason="run through benchmarks.loopback")
os.environ["PYTHONPATH"] = str(ROOT)


def make_probe():
    class Probe(Toy):
        def step(self, action):
            action *= 1  # environments may write to their action
            return super().step(action)

        def whereabouts(self):
            return os.getpid(), ray.get_runtime_context().get_node_id()

        def add(self, a, method=0):
            return self.length + a + method

    return Probe(spaces.Dict(a=spaces.Box(-1, 1, (3,)), b=spaces.Discrete(4)), length=3, truncate=True)


def on_ray(n_envs, n_workers=2, **kwargs):
    return make_vec_env(make_probe, n_envs, vec_env_cls=RayVecEnv, vec_env_kwargs=dict(n_workers=n_workers), **kwargs)


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, timeout=20)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_local_ray_keeps_the_contract_and_leaves_no_process(tmp_path):
    env, reference = on_ray(5, monitor_dir=str(tmp_path)), make_vec_env(make_probe, 5)
    histories = []
    for each in (env, reference):
        each.seed(3)
        each.set_options([{"index": index} for index in range(5)])
        each.env_method("set_wrapper_attr", "length", 2, indices=[4, 1])
        each.set_attr("label", "x", indices=-1)
        history = [each.reset(), list(each.reset_infos)]
        for _ in range(7):
            obs, rewards, dones, infos = each.step(np.full((5, 2), 0.25, dtype=np.float32))
            history += [obs, rewards, dones, [info | {"episode": None} for info in infos], list(each.reset_infos)]
        history += [
            each.get_attr("length"),
            each.get_attr("label", 4),
            each.env_method("add", 1, method=10, indices=[3, 1, 0]),
        ]
        histories.append([*history, each.env_is_wrapped(Monitor), each.has_attr("length"), each.has_attr("label")])
    np.testing.assert_equal(*histories)
    assert len(load_results(str(tmp_path))) == 12 and len({pid for pid, _ in env.env_method("whereabouts")}) == 2

    for algorithm, kwargs in [(CRPN, dict(n_steps=8)), (CRPN, dict(n_episodes=7)), (PPO, dict(n_steps=8, batch_size=20))]:
        assert same(*(state_of(algorithm("MultiInputPolicy", each, seed=0, **kwargs).learn(80)) for each in (env, reference)))

    with pytest.raises(AssertionError, match=r"(?s)helpers.py.*in step.*action_space.contains"):
        env.step(np.full((5, 2), 9.0))
    with pytest.raises(AttributeError):
        env.get_attr("missing")
    processes = psutil.Process().children(recursive=True)
    env.close()
    env.close()
    assert processes and not ray.is_initialized()
    assert_all_end(processes)


def test_acting_in_workers(tmp_path):
    """One test, since each worker takes seconds to start. Two threads start Ray at once, as under the Zoo's --n-jobs."""

    class Fragile(Toy):
        faults = ()

        def step(self, action):
            if self.faults:
                fault, *self.faults = self.faults
                if fault == "raise":
                    raise ZeroDivisionError("the simulator's own")
                return super().step(action)[0], np.nan, False, False, {}
            return super().step(action)

    envs, makers = {}, [lambda n=n: Monitor(Fragile(length=n, truncate=n == 3)) for n in (2, 3, 7)]
    threads = [threading.Thread(target=lambda n=n: envs.update({n: RayVecEnv(makers, n)})) for n in (1, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    try:
        for policy, settings in [
            ("MlpPolicy", dict(n_steps=8)),
            ("SoftmaxMlpPolicy", dict(n_steps=8, critic="value")),
            ("MlpPolicy", dict(n_episodes=5)),
        ]:
            before = sum(envs[2].get_attr("total"))
            one, two = (CRPN(policy, envs[n], act_in_workers=True, seed=0, **settings).learn(48) for n in (1, 2))
            assert same(state_of(one), state_of(two)) and sum(envs[2].get_attr("total")) - before == two.num_timesteps
        assert two.num_timesteps == 3 * 17 and [episode["l"] for episode in two.ep_info_buffer].count(7) == 3

        model = CRPN("MlpPolicy", envs[2], n_steps=8, act_in_workers=True, critic="value")
        model.learn(48, CheckpointCallback(8, str(tmp_path)))
        assert len(list(tmp_path.glob("*.zip"))) == 2 and len(model.rollout_buffer.unfinished) == 3 + 2
        envs[2].env_method("set_wrapper_attr", "faults", ["raise"], indices=2)
        with pytest.warns(UserWarning, match="ZeroDivisionError.*collected again"):
            assert model.learn(24)._n_updates == 3
        for faults, error, message in [(["raise"] * 9, ZeroDivisionError, "own"), (["nan"], ValueError, "environment 2")]:
            envs[2].env_method("set_wrapper_attr", "faults", faults, indices=2)
            with pytest.raises(error, match=message):
                model.learn(24)
            model.save(tmp_path / "model")
        with pytest.raises(ValueError, match="cannot use VecNormalize"):
            CRPN("MlpPolicy", VecNormalize(envs[2]), act_in_workers=True)

        (snippet,), names = SNIPPETS["ray.md"], {}
        exec(snippet.replace(", 100,", ", 2,").replace(": 8}", ": 1}").replace("1_000_000", "1"), names)
        assert names["model"]._n_updates == 1 and names["model"].num_timesteps == 2 * 128
    finally:
        for env in envs.values():
            env.close()


def test_on_two_nodes_a_killed_worker_is_an_error_that_training_survives(tmp_path, monkeypatch):
    node = dict(num_cpus=1, object_store_memory=100 * 2**20)
    cluster = Cluster(initialize_head=True, head_node_args=node | dict(include_dashboard=False))
    try:
        second = cluster.add_node(**node)
        ray.init(cluster.address)
        cluster.wait_for_nodes()
        env = on_ray(4)
        pids, nodes = zip(*env.env_method("whereabouts"), strict=True)
        workers = [psutil.Process(pid) for pid in set(pids)]
        assert len(set(nodes)) == 2

        model = CRPN("MultiInputPolicy", env, n_steps=8)
        with pytest.raises(RuntimeError, match=r"worker died.*set_env"):
            model.learn(1000, Hook(lambda callback: callback.n_calls != 12 or os.kill(pids[-1], signal.SIGKILL)))
        model.save(tmp_path / "model")
        env.close()
        assert ray.is_initialized()  # the cluster is the user's
        assert_all_end(workers)
        resumed = CRPN.load(tmp_path / "model", DummyVecEnv([make_probe] * 4))
        assert resumed.learn(32, reset_num_timesteps=False)._n_updates == 2

        env, killed = on_ray(4), []
        assert len({node for _, node in env.env_method("whereabouts")}) == 2
        model = CRPN("MultiInputPolicy", env, n_steps=8, act_in_workers=True)
        with pytest.warns(UserWarning, match="died, and was replaced"):
            model.learn(96, Hook(rollout_end=lambda _: killed or killed.append(cluster.remove_node(second))))
        assert model._n_updates == 3 and len({node for _, node in env.env_method("whereabouts")}) == 1
        env.close()

        monkeypatch.chdir(tmp_path)
        started, start = [], RayVecEnv.__init__
        monkeypatch.setattr(
            RayVecEnv, "__init__", lambda self, env_fns: started.append(len(env_fns)) or start(self, env_fns, 1)
        )
        for run, flag in enumerate(["--vec-env ray", "--act-in-workers"], start=1):
            command = f"sb3-crpn train --algo crpn --env CartPole-v1 -n 64 --eval-freq -1 {flag} -params n_envs:2"
            monkeypatch.setattr(sys, "argv", command.split())
            cli.main()
            assert started == [2] * run and len(load_results(f"logs/crpn/CartPole-v1_{run}")) > 0
        assert CRPN.load("logs/crpn/CartPole-v1_2/CartPole-v1.zip").act_in_workers
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_bad_number_of_workers_is_refused():
    with pytest.raises(ValueError, match="n_workers"):
        RayVecEnv([make_probe], n_workers=0)
