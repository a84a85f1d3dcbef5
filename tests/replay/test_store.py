"""The ring of steps, against a plain list of them."""

import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_crpn.replay.store import Steps, Store


def filled(lengths, n_envs, end_chance, max_bytes, seed=0):
    """An observation is its environment's number, its episode's, and its age. Gives the store and all steps in order."""
    store, rng, played = Store(spaces.Box(0, 1e6, (3,)), spaces.Discrete(2), max_bytes), np.random.default_rng(seed), []
    obs = np.c_[np.arange(n_envs), np.zeros((n_envs, 2))]
    for length in lengths:
        rows, ended = [], rng.random((length, n_envs)) < end_chance
        for ends in ended:
            rows.append((obs, obs + np.array([0, 0, 1])))
            obs = np.where(ends[:, None], obs * [1, 1, 0] + [0, 1, 0], rows[-1][1])
        before, after = np.array(rows).swapaxes(0, 1)
        steps = Steps(before, after, ended[..., None], before.sum(2), ended & (before[..., 1] % 2 > 0), ended, None)
        store.append(steps, store.standing(True, n_envs) >= 0, played=True)
        played += before.reshape(-1, 3).tolist()
    return store, played


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(1, 9), st.floats(0, 1), st.integers(2400, 9000))
def test_it_keeps_the_latest_steps_and_what_followed_each(lengths, n_envs, end_chance, max_bytes):
    store, played = filled(lengths, n_envs, end_chance, max_bytes)
    rows, next_obs = store.at(store.steps()), store.observations(store.following(store.steps()))
    assert sum(array.nbytes for array in store.rows.arrays()) <= max_bytes
    assert len(rows.gaps) == store.size() >= min(len(played), store.capacity // 2 - n_envs)
    assert all(step in played[-store.size() - n_envs :] for step in rows.obs.tolist())
    assert (next_obs - rows.obs == [0, 0, 1]).all() and (rows.rewards == rows.obs.sum(1)).all()


def test_its_summary_follows_each_change(monkeypatch):
    monkeypatch.setattr("sb3_crpn.replay.store.BLOCK", 16)
    store, ones = filled([30, 30], 3, 0.2, 4000)[0], np.ones((7, 3))
    for change in (
        lambda: store.append(
            Steps(*[np.zeros((7, 3, 3))] * 2, ones[..., None], ones, ones < 0, ones > 0, None), ones[0] < 0, False
        ),
        lambda: store.set_rewards(store.steps()[::9], -1.0 * store.steps()[::9]),
        store.forget_played,
    ):
        store.summary()
        change()
        rows = store.at(store.steps())
        rewards = rows.rewards.astype(float)
        best = [max(rewards[rows.terminated == ends], default=-np.inf) for ends in (False, True)]
        np.testing.assert_allclose(store.summary(), [len(rewards), rows.played.sum(), rewards.mean(), rewards.var(), *best])


def test_every_step_is_as_likely_to_be_in_a_segment_and_segments_run_across_rollouts():
    store, rng, counts = filled([8] * 12, 4, 0.05, 2**20)[0], np.random.default_rng(0), 0
    for _ in range(400):
        ids, is_step, *_ = store.segments(store.draw(2048, rng), 16, rng)
        rows = store.at(ids)
        goes_on = np.flatnonzero(is_step & ~rows.terminated)
        assert (rows.obs[goes_on + 1] - rows.obs[goes_on] == [0, 0, 1]).all()
        counts += np.bincount(ids[is_step], minlength=store.end)
    assert np.diff(np.flatnonzero(~is_step | rows.terminated)).max() == 17
    np.testing.assert_allclose(counts[store.steps()], 400 * 2048 / store.size(), rtol=0.08)
