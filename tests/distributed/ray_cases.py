"""Cases on real Ray. test_isolated.py runs them where no packet can leave the machine."""

import os
import signal
import sys

import numpy as np
import psutil
import pytest
import ray
from gymnasium import spaces
from ray.cluster_utils import Cluster
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.loopback import is_isolated
from sb3_crpn import CRPN
from sb3_crpn.distributed import RayVecEnv
from sb3_crpn.zoo import cli
from tests.helpers import ROOT, Hook, Toy, same, state_of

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


def test_on_two_nodes_a_killed_worker_is_an_error_that_training_survives(tmp_path, monkeypatch):
    node = dict(num_cpus=1, object_store_memory=100 * 2**20)
    cluster = Cluster(initialize_head=True, head_node_args=node | dict(include_dashboard=False))
    try:
        cluster.add_node(**node)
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

        monkeypatch.chdir(tmp_path)
        command = "sb3-crpn train --algo crpn --env CartPole-v1 -n 64 --eval-freq -1 --vec-env ray -params n_envs:2"
        monkeypatch.setattr(sys, "argv", command.split())
        started, start = [], RayVecEnv.__init__
        monkeypatch.setattr(
            RayVecEnv, "__init__", lambda self, env_fns: started.append(len(env_fns)) or start(self, env_fns, 1)
        )
        cli.main()
        assert started == [2] and len(load_results("logs/crpn/CartPole-v1_1")) > 0
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_bad_number_of_workers_is_refused():
    with pytest.raises(ValueError, match="n_workers"):
        RayVecEnv([make_probe], n_workers=0)
