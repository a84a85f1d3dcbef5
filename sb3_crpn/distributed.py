"""A vector environment spread over Ray actors."""

import os
import pickle
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_crpn.policies.distributions import MaskError
from sb3_crpn.rollouts.workers import Order, Player, Segment

try:
    import ray
except ImportError as error:
    raise ImportError('RayVecEnv needs Ray. In a clone of sb3-crpn, run: pip install ".[ray]"') from error

__all__ = ["RayVecEnv"]

CLOSE_TIMEOUT = 10.0
TRIES = 3  # at one segment
WAITS_FOR_RESTART = 20  # Ray waits longer each time
RESTART_TIMEOUT = 600.0
#: Calls that must not run twice, as they might if the worker died before it replied
_NOT_REPEATABLE = ("step", "close", "env_method")
_ray_lock = threading.RLock()  # the Zoo's --n-jobs makes and closes environments in several threads
_lasting_thread = ThreadPoolExecutor(1)  # Ray's processes die with the thread that started them
# The open environments that run on a local Ray which this module started: the last one to close stops it
_on_local_ray: "weakref.WeakSet[RayVecEnv]" = weakref.WeakSet()


class _LostEnvironmentsError(RuntimeError):
    """Ray has restarted a worker, whose new environments have not been reset."""


def _pickled(reply: Any) -> bytes:
    try:
        return pickle.dumps(reply, protocol=5)  # twice as fast on a step's many small numbers
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(reply)


class _Worker:
    """Messages are plain pickles, because Ray's own format would hand both sides read-only arrays."""

    def __init__(self, folder: str, env_fns: bytes, first: int):
        with suppress(OSError):  # relative paths, such as Monitor's, mean the driver's folder wherever that exists
            os.chdir(folder)
        self._env_fns, self._first = env_fns, first

    @cached_property
    def player(self) -> Player:
        """Made in a call, so that an environment's error reaches the driver as itself."""
        return Player(DummyVecEnv(cloudpickle.loads(self._env_fns)), self._first)

    def call(self, message: bytes) -> bytes:
        method, args, kwargs = cloudpickle.loads(message)
        return _pickled((getattr(self, method, None) or getattr(self.player.venv, method))(*args, **kwargs))

    def describe(self) -> tuple[gym.Space, gym.Space, dict[str, Any]]:
        venv = self.player.venv
        return venv.observation_space, venv.action_space, venv.metadata

    def reset(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, ...]:
        venv = self.player.venv
        venv._seeds, venv._options = seeds, options  # type: ignore[assignment]
        self.player.saw(obs := venv.reset(), dones=True)
        return obs, venv.reset_infos

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        if self.player.obs is None:
            raise _LostEnvironmentsError
        obs, rewards, dones, infos = self.player.venv.step(actions)
        self.player.saw(obs, dones)
        return obs, rewards, dones, infos, self.player.venv.reset_infos

    def ready(self) -> None:
        """Returns once the worker is up."""

    def play(self, order: Order) -> bytes:
        """The segments, and whether the environments had to be reset first, as after a failure or a restart."""
        if lost := self.player.obs is None:
            count = self.player.venv.num_envs
            self.reset([order.seed + self._first + env for env in range(count)], [{}] * count)
        try:
            return _pickled((self.player.play(order), lost))
        except Exception:
            self.player.obs = None
            raise


class RayVecEnv(VecEnv):
    """
    Runs environments in Ray actors, many to an actor, with one message for each actor and step,
    or for each actor and update if the algorithm has ``act_in_workers=True``.
    It uses the cluster that ``ray.init`` has joined or ``RAY_ADDRESS`` names, or else starts a local Ray.

    :param env_fns: Functions that create the environments
    :param n_workers: How many actors; by default one for each CPU of the cluster, and never more than environments
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]], n_workers: int | None = None):
        if not env_fns or not (n_workers is None or (isinstance(n_workers, int | np.integer) and n_workers >= 1)):
            raise ValueError(f"RayVecEnv needs at least one environment and a whole n_workers >= 1, not {n_workers!r}")
        with _ray_lock:
            if _on_local_ray or not ray.is_initialized():
                _on_local_ray.add(self)
            if not ray.is_initialized():
                os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
                # Replies over Ray's default of 100 KB would take a slower detour through its object store
                os.environ.setdefault("RAY_max_direct_call_object_size", str(2**21))
                start = partial(ray.init, os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)
                if threading.current_thread() is threading.main_thread():
                    start()
                else:
                    _lasting_thread.submit(start).result()
        n_workers = min(n_workers or max(int(ray.cluster_resources().get("CPU", 1)), 1), len(env_fns))
        self._slices = [slice(part[0], part[-1] + 1) for part in np.array_split(range(len(env_fns)), n_workers)]
        # A token share of a CPU keeps workers off CPU-less head nodes, yet an evaluation environment never waits for one
        worker_class = ray.remote(num_cpus=0.01, scheduling_strategy="SPREAD", max_restarts=-1)(_Worker)
        self._workers: list[Any] = []
        self._pending: list[tuple[int, Any]] = []
        try:
            for part in self._slices:
                self._workers.append(worker_class.remote(os.getcwd(), cloudpickle.dumps(env_fns[part]), int(part.start)))
            observation_space, action_space, metadata = self._receive([self._send(i, "describe") for i in range(n_workers)])[0]
            self.num_envs = len(env_fns)
            super().__init__(len(env_fns), observation_space, action_space)
        except BaseException:
            self.close()
            raise
        self.metadata = metadata

    def _send(self, worker: int, method: str, /, *args: Any, **kwargs: Any) -> tuple[int, Any]:
        if not self._workers:
            raise RuntimeError("This RayVecEnv is closed. Create a new one.")
        call = self._workers[worker].call
        call = call if method in _NOT_REPEATABLE else call.options(max_task_retries=WAITS_FOR_RESTART)
        return worker, call.remote(cloudpickle.dumps((method, args, kwargs)))

    def _play(self, order: Order) -> list[Segment]:
        """One rollout. A worker that fails is asked again, once Ray has it back."""
        if not self._workers:
            raise RuntimeError("This RayVecEnv is closed. Create a new one.")
        shared, segments = ray.put(order), []
        calls = [worker.play.remote(shared) for worker in self._workers]
        for index, (worker, call) in enumerate(zip(self._workers, calls, strict=True)):
            setback = "died, and was replaced"
            for tries_left in reversed(range(TRIES)):
                try:
                    ((played, lost),) = self._receive([(index, call)])
                    break
                except MaskError:  # not a mishap that another try should hide
                    raise
                except Exception as error:
                    if not tries_left:
                        raise
                    if isinstance(error, ray.exceptions.RayTaskError):
                        setback = f"failed with {error.cause!r}"
                    ready = worker.ready.options(max_task_retries=WAITS_FOR_RESTART).remote()
                    if not ray.wait([ready], timeout=RESTART_TIMEOUT)[0]:
                        raise RuntimeError(
                            f"Worker {index} has not come back in {RESTART_TIMEOUT:.0f} seconds. The model is intact: save "
                            "it, and check that the cluster has a node with a CPU."
                        ) from error
                    call = worker.play.remote(shared)
            if lost:
                warnings.warn(
                    f"Worker {index} {setback}. Its environments were reset, and its segment was collected again.",
                    stacklevel=2,
                )
            segments += played
        return segments

    def _receive(self, calls: list[tuple[int, Any]]) -> list[Any]:
        try:
            return [cloudpickle.loads(reply) for reply in ray.get([reference for _, reference in calls])]
        except (ray.exceptions.RayActorError, _LostEnvironmentsError) as error:
            raise RuntimeError(
                "A RayVecEnv worker died, and its environments with it. The model is intact: save it, or close this "
                "environment, pass a new one to model.set_env() and call learn(reset_num_timesteps=False)."
            ) from error

    def reset(self) -> VecEnvObs:
        calls = [self._send(i, "reset", self._seeds[part], self._options[part]) for i, part in enumerate(self._slices)]
        obs, self.reset_infos = map(_join, zip(*self._receive(calls), strict=True))
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._pending = [self._send(worker, "step", actions[part]) for worker, part in enumerate(self._slices)]

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos, self.reset_infos = map(_join, zip(*self._receive(self._pending), strict=True))
        return obs, rewards, dones, infos

    def _each(self, method: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a ``VecEnv`` method on the given environments, in their order."""
        places = [(worker, i) for worker, part in enumerate(self._slices) for i in range(part.stop - part.start)]
        targets = [places[index] for index in self._get_indices(indices)]
        replies = self._receive([self._send(worker, method, *args, indices=[i], **kwargs) for worker, i in targets])
        return [reply and reply[0] for reply in replies]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each("get_attr", indices, attr_name)

    def has_attr(self, attr_name: str) -> bool:
        return all(self._receive([self._send(worker, "has_attr", attr_name) for worker in range(len(self._slices))]))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._each("set_attr", indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._each("env_method", indices, method_name, *method_args, **method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._each("env_is_wrapped", indices, wrapper_class)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return _join(self._receive([self._send(worker, "get_images") for worker in range(len(self._slices))]))

    def close(self) -> None:
        """Close the environments and end the workers, dead or stuck ones included."""
        if self._workers and ray.is_initialized():
            with suppress(ray.exceptions.RayError):
                closing = [self._send(worker, "close")[1] for worker in range(len(self._workers))]
                ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT)
            for worker in self._workers:
                ray.kill(worker)
        self._workers, self._pending = [], []
        with _ray_lock:
            if self in _on_local_ray:
                _on_local_ray.remove(self)
                if not _on_local_ray:
                    ray.shutdown()


def _join(parts: Sequence[Any]) -> Any:
    """The workers' arrays, lists, or dictionaries or tuples of arrays, as one."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: _join([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_join, zip(*parts, strict=True)))
    return [item for part in parts for item in part] if isinstance(first, list) else np.concatenate(parts)
