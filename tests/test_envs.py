"""Every way to give an env yields the same rows, and every real mistake is named."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import minirl
from minirl.errors import EnvError, SettingsError
from minirl.runner.progress import Metrics
from tests.helpers import ALGORITHMS, Wander, learner_for, same_weights, small, train


class Clean(Wander):
    """A dict observation, with the mask in the info."""

    def __init__(self):
        super().__init__()
        self.observation_space = Dict(a=self.inner, b=Discrete(5, start=2))

    def reset(self, *, seed=None, options=None):
        x, _ = super().reset(seed=seed)
        return self.show(x, 0.0, False, False)[::4]

    def step(self, action):
        assert self.mask[action]
        x, reward, terminated, truncated, _ = super().step(action)
        return self.show(x, float(round(reward)), terminated, truncated)

    def show(self, x, *outcome):
        obs = {"a": x, "b": 2 + int(x[0] > 0)}
        return self.change(obs, *outcome, {"action_mask": self.mask})

    def change(self, *step):
        return step


def variant(change, **attributes):
    """`Clean`, with `change(self, obs, reward, terminated, truncated, info)` on each step."""
    return type("MyEnv", (Clean,), {"change": change, **attributes})


def with_obs(**changes):
    return variant(lambda _, obs, *rest: (obs | {k: f(obs[k]) for k, f in changes.items()}, *rest))


def with_reward(change):
    return variant(lambda _, obs, reward, *rest: (obs, change(reward), *rest))


def with_mask(change, when=lambda terminated, truncated: True):
    def replace(self, obs, reward, terminated, truncated, info):
        mask = change(self.mask) if when(terminated, truncated) else self.mask
        return obs, reward, terminated, truncated, {} if mask is None else {"action_mask": mask}

    return variant(replace)


def with_mask_in_obs(key):
    def init(self):
        Clean.__init__(self)
        self.observation_space = Dict({**self.observation_space, key: Box(0, 1, (4,))})

    return variant(lambda self, obs, *rest: (obs | {key: self.mask}, *rest[:3], {}), __init__=init)


def reuse_buffer(self, obs, *rest):
    self.buffer[:] = obs["a"]
    return obs | {"a": self.buffer}, *rest


def on_termination(terminated, truncated):
    return terminated


def on_truncation(terminated, truncated):
    return truncated


SLOPPY = {
    "float64": with_obs(a=np.float64),
    "list": with_obs(a=np.ndarray.tolist, b=np.int32),
    "int reward": with_reward(int),
    "numpy reward": with_reward(lambda reward: np.array([reward])),
    "one buffer for all copies": variant(reuse_buffer, buffer=np.zeros(3, np.float32)),
    "key order": variant(lambda _, obs, *rest: (dict(reversed(obs.items())), *rest)),
    "int flags": variant(lambda _, o, r, term, trunc, i: (o, r, int(term), int(trunc), i)),
    "list mask": with_mask(np.ndarray.tolist),
    "bool mask": with_mask(lambda mask: mask > 0),
    "float mask": with_mask(np.float64),
    "no mask at the end": with_mask(lambda _: None, on_termination),
    "empty mask at the end": with_mask(lambda _: [], on_termination),
    "all-false mask at the end": with_mask(np.zeros_like, on_termination),
    "mask in obs": with_mask_in_obs("action_mask"),
    "Tianshou's mask": with_mask_in_obs("mask"),
    "mask method": variant(lambda _, *step: (*step[:4], {}), action_masks=lambda self: self.mask),
}


@pytest.fixture(scope="module")
def clean():
    return {algorithm: train(small(algorithm), Clean) for algorithm in ("ppo", "dqn")}


@pytest.mark.parametrize("name", SLOPPY)
def test_a_sloppy_env_trains_exactly_like_a_clean_one(name, clean):
    for algorithm, expected in clean.items():
        assert same_weights(train(small(algorithm), SLOPPY[name]), expected)


def with_spaces(**spaces):
    def build():
        env = Clean()
        vars(env).update(spaces)
        return env

    return build


class OldStep(Clean):
    def step(self, action):
        return super().step(action)[:4]


class OldReset(Clean):
    def reset(self, seed=None):
        return super().reset(seed=seed)[0]


class LateMask(Clean):
    def step(self, action):
        return super().step(self.mask.argmax())

    def reset(self, seed=None):
        return super().reset(seed=seed)[0], {}


SHARED = Clean()
MISTAKES = {
    r"step\(\) returned 4 values.*terminated.*truncated": OldStep,
    r"reset\(\) must return \(observation, info\)": OldReset,
    r"mask appeared, but reset\(\) gave none": LateMask,
    r"obs\['a'\] has shape \(2,\), but its space says \(3,\)": with_obs(a=lambda x: x[:2]),
    r"obs\['a'\] has shape \(\), but": with_obs(a=lambda x: x[0]),
    r"obs\['b'\] holds values outside": with_obs(b=lambda _: 1),
    r"obs\['b'\] is missing": variant(lambda _, obs, *rest: ({"a": obs["a"]}, *rest)),
    r"MyEnv \(env 0\), step 0 of its episode: obs\['a'\] is NaN": with_obs(a=lambda x: x * np.nan),
    r"step 1 of its episode: the reward is NaN or infinite": with_reward(lambda _: np.inf),
    r"reward must be one number, not None": with_reward(lambda _: None),
    r"mask has 3 entries, but there are 4 actions": with_mask(lambda mask: mask[:3]),
    r"mask must hold 1 for legal and 0": with_mask(lambda mask: np.where(mask, 0, -1e9)),
    r"truncated, and its last action mask.*DQN": with_mask(lambda _: None, on_truncation),
    r"unsupported space Text": with_spaces(observation_space=Dict(a=Text(3))),
    r"action space Dict.* is unsupported": with_spaces(action_space=Dict(a=Discrete(2))),
    r"has no actions to mask": with_spaces(action_space=Box(0, 1)),
    r"returns the same env each time": lambda: SHARED,
    r"gave a NoneType, which has no reset": lambda: None,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_real_mistake_is_named(message):
    with pytest.raises(EnvError, match=message):
        train(small("dqn"), MISTAKES[message])


def test_an_all_false_mask_names_the_env_and_the_step():
    class Stuck(gymnasium.Env):
        observation_space, action_space = Box(0, 1), MultiDiscrete([2, 2])

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return [0.0], {"action_mask": ([1, 0], [1, 1])}

        def step(self, action):
            self.time += 1
            return [0.0], 0, False, False, {"action_mask": [1, 1, 0, self.time < 3]}

    with pytest.raises(EnvError, match=r"Stuck \(env 0\), step 3 of its episode: .*all false"):
        train(small("ppo"), Stuck)


def test_only_dqn_needs_a_mask_after_a_truncation():
    env = with_mask(lambda _: None, on_truncation)
    assert same_weights(train(small("ppo"), env), train(small("ppo"), Clean))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("CartPole-v1", {"env_kwargs": {"size": 3}}, "does not take these env_kwargs"),
        (Wander, {"env_kwargs": {"size": 3}}, "cannot call Wander.*'size'"),
        (Wander(), {}, r"as in lambda: Wander\(...\)"),
        ("no_such_module:Env", {}, "cannot import 'no_such_module'"),
        ("no_such_file.py:Env", {}, "there is no file"),
        ("tests.helpers:Missing", {}, "defines nothing called 'Missing'"),
        (SyncVectorEnv([Wander] * 3), {}, "num_envs is 4, but SyncVectorEnv has 3"),
        (SyncVectorEnv([Wander] * 4), {"learners": 2}, "Pass a function that builds it"),
    ],
)
def test_an_env_that_cannot_be_built_says_why(env, options, message):
    with pytest.raises(SettingsError, match=message):
        train(small("ppo"), env, **options)


def test_every_form_of_env_gives_the_same_run(tmp_path):
    (tmp_path / "mine.py").write_text("from tests.helpers import Wander as make")
    gymnasium.register("Wander-v0", Wander)
    config, expected = small("dqn"), train(small("dqn"), partial(Wander, masked=True))
    for env in (
        "Wander-v0",
        "tests.helpers:Wander-v0",
        "tests.helpers:Wander",
        f"{tmp_path}/mine.py:make",
    ):
        assert same_weights(train(config, env, env_kwargs={"masked": True}), expected)
    for mode in AutoresetMode:
        ready_made = SyncVectorEnv([partial(Wander, masked=True)] * 4, autoreset_mode=mode)
        assert same_weights(train(config, ready_made), expected)
    in_workers = train(small("dqn", env_workers=2), "Wander-v0", env_kwargs={"masked": True})
    assert same_weights(in_workers, expected)


class Tagged(gymnasium.Env):
    """Shows (length of this episode, step), and pays the action. The lengths depend on the seed."""

    observation_space, action_space = Box(0, 99, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.longest = self.longest if seed is None else 2 + 4 * (seed % 3)
        self.length, self.time = int(self.np_random.integers(1, self.longest)), 0
        return self.show()

    def step(self, action):
        assert action != self.time % 3
        self.time += 1
        (obs, info), done = self.show(), self.time == self.length
        return (
            obs,
            float(action),
            done and self.length % 2 == 0,
            done and self.length % 2 == 1,
            info,
        )

    def show(self):
        return np.float32([self.length, self.time]), {"action_mask": np.arange(3) != self.time % 3}


def vector(kind, mode):
    if kind == "async":
        return AsyncVectorEnv([Tagged] * 3, autoreset_mode=mode)
    return VectorWrapper(SyncVectorEnv([Tagged] * 3, autoreset_mode=mode))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["wrapped", "async"])
def test_every_autoreset_mode_gives_whole_episodes_in_our_layout(kind, mode):
    config = small("ppo", num_envs=3, recurrent=True)
    with learner_for(config, partial(vector, kind, mode)) as learner:
        rollouts = [learner.run.collect() for _ in range(60)]
        assert max(map(len, learner.run.collector.backlog)) < 12
        for rollout in rollouts:
            batch = learner.run.batch(rollout)[:-1]
            log_probs = learner.network(batch, batch.state[0])[0].log_prob(batch.action)
            assert (log_probs - batch.log_prob)[batch.valid].abs().max() < 1e-6
    rows = np.concatenate([rollout[:-1] for rollout in rollouts] + [rollouts[-1][-1:]])
    steps, led_to = rows[:-1][rows["valid"][:-1]], rows[1:][rows["valid"][:-1]]
    length, time = steps["obs"].T
    assert np.array_equal(led_to["obs"], steps["obs"] + [0, 1])
    assert np.array_equal(led_to["valid"], time + 1 < length)
    assert np.array_equal(steps["first"], time == 0)
    assert np.array_equal(steps["truncated"], (time + 1 == length) & (length % 2 == 1))
    assert np.array_equal(steps["reward"], steps["action"])
    assert np.array_equal(led_to["mask"].argmin(1), (time + 1) % 3)
    assert learner.run.steps == len(steps)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_plays_each_seeds_first_episode_in_any_mode(mode):
    policy = train(small("ppo"), Tagged, steps=1)
    expected = [int(Tagged().reset(seed=seed)[0][0]) for seed in range(5, 25)]
    assert minirl.evaluate(policy, Tagged, 20, seed=5).lengths == expected
    with closing(vector("wrapped", mode)) as env:
        assert minirl.evaluate(policy, env, 20, seed=5) == minirl.evaluate(
            policy, Tagged, 20, seed=5
        )


class Reusing(Tagged):
    def __init__(self, reused):
        self.reused, self.arrays = reused, {"obs": np.zeros(2), "mask": np.zeros(3, bool)}

    def show(self):
        obs, info = super().show()
        fresh = {"obs": obs, "mask": info["action_mask"]}
        self.arrays[self.reused][:] = fresh[self.reused]
        fresh[self.reused] = self.arrays[self.reused]
        return fresh["obs"], {"action_mask": fresh["mask"]}


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("reused", ["obs", "mask"])
@pytest.mark.parametrize("kind", [AsyncVectorEnv, SyncVectorEnv])
def test_a_final_observation_that_the_reset_overwrites_is_refused(kind, reused):
    def build():
        mode = AutoresetMode.SAME_STEP
        return VectorWrapper(kind([partial(Reusing, reused)] * 4, autoreset_mode=mode))

    with pytest.raises(EnvError, match=r"reuses the array.*Return a copy"):
        train(small("dqn"), build)


class Counting(VectorEnv):
    """Starts anew within its third step."""

    num_envs, single_action_space = 4, Discrete(2)
    single_observation_space, observation_space = Box(0, 3, (1,)), Box(0, 3, (4, 1))

    def __init__(self, mode, gives_final_obs=False):
        self.gives_final_obs, self.obs = gives_final_obs, np.zeros((4, 1))
        if mode:
            self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, actions):
        self.obs[:] = (self.obs + 1) % 3
        info = {"final_obs": self.obs} if self.gives_final_obs else {}
        return self.obs, np.ones(4), np.zeros(4, bool), self.obs[:, 0] == 0, info


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "does not declare when it resets"),
        ([AutoresetMode.NEXT_STEP], "but has reset before that"),
        ([AutoresetMode.SAME_STEP], r'has no info\["final_obs"\]'),
        ([AutoresetMode.SAME_STEP, True], "reuses the array"),
    ],
)
def test_a_vector_env_must_reset_as_it_declares(arguments, message, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as ale-py
    with pytest.raises(EnvError, match=message):
        train(small("ppo"), partial(Counting, *arguments))


def test_returns_are_counted_across_rollouts():
    with learner_for(small("ppo", num_envs=1, rollout_length=3), Tagged, seed=1) as learner:
        metrics, rollouts = Metrics(), [learner.run.collect() for _ in range(40)]
    expected, total = [], [0.0, 0]
    for rollout in rollouts:
        metrics.count_episodes(rollout, actor=0)
        for row in rollout[:-1][rollout["valid"][:-1]]:
            total = [total[0] + row["reward"], total[1] + 1]
            if row["terminated"] or row["truncated"]:
                expected, total = [*expected, total], [0.0, 0]
    assert metrics.finished == expected
    assert max(length for _, length in expected) > 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_evaluating_during_training_does_not_change_the_run(algorithm):
    evaluated = small(algorithm, eval_every_steps=50, eval_episodes=2)
    assert same_weights(train(evaluated, Clean), train(small(algorithm), Clean))


def test_evaluation_refuses_an_env_that_does_not_fit():
    policy = train(small("ppo"), "CartPole-v1", steps=1)
    with pytest.raises(
        EnvError, match=r"Acrobot-v1 does not fit.*Discrete\(3\), not Discrete\(2\)"
    ):
        minirl.evaluate(policy, "Acrobot-v1")
