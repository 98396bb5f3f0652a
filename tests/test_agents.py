"""Several agents, one policy."""

import inspect
import warnings
from functools import partial
from unittest.mock import Mock

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo.test import parallel_api_test

import minirl
from minirl.errors import EnvError
from minirl.store.runfiles import read_metrics
from tests.helpers import ALGORITHMS, learner_for, small, train

# agent: (the step at which it joins, the step at which it leaves)
SHIFTS = {"early": (0, 2), "whole": (0, 5), "late": (1, 4)}


class Shifts(pettingzoo.ParallelEnv):
    """Each agent is shown its own cue when it joins, and is paid for naming it as it leaves."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, list(SHIFTS)
        self.spaces = Dict(observation=Box(-1, 1, (2,)), action_mask=Box(0, 1, (3,))), Discrete(3)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.cues = {agent: int(self.rng.integers(2)) for agent in SHIFTS}
        self.time, self.agents = 0, ["early", "whole"]
        return {a: self.show(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert 2 not in actions.values(), "illegal action"
        self.time += 1
        present = [a for a, (start, stop) in SHIFTS.items() if start <= self.time <= stop]
        self.agents = [a for a in present if self.time < SHIFTS[a][1]]
        left = {a: a not in self.agents for a in present}
        rewards = {a: float(left[a] and actions[a] == self.cues[a]) for a in present}
        never = dict.fromkeys(present, False)
        return {a: self.show(a) for a in present}, rewards, left, never, {a: {} for a in present}

    def show(self, agent):
        start, stop = SHIFTS[agent]
        cue = (2 * self.cues[agent] - 1) * (self.time == start)
        return {
            "observation": np.float32([cue, self.time == stop - 1]),
            "action_mask": np.int8([1, 1, 0]),
        }


def play(policy, env, seed):
    """Each agent's return in one episode."""
    player, returns = minirl.Player(policy), dict.fromkeys(env.possible_agents, 0.0)
    observations, _ = env.reset(seed=seed)
    while env.agents:
        actions = player.act_many({agent: observations[agent] for agent in env.agents})
        observations, rewards, *_ = env.step(actions)
        for agent, reward in rewards.items():
            returns[agent] += reward
    return list(returns.values())


def test_agents_that_join_late_or_leave_early_get_episodes_of_their_own():
    parallel_api_test(Shifts())
    with learner_for(small("ppo", num_envs=1, rollout_length=7), Shifts) as learner:
        rows = learner.run.collect()
    assert rows["valid"].T.tolist() == [
        [1, 1, 0, 0, 0, 0, 1, 1],
        [1, 1, 1, 1, 1, 0, 1, 1],
        [0, 1, 1, 1, 0, 0, 0, 1],
    ]
    assert np.argwhere(rows["first"]).tolist() == [[0, 0], [0, 1], [1, 2], [6, 0], [6, 1], [7, 2]]
    assert np.argwhere(rows["terminated"]).tolist() == [[1, 0], [3, 2], [4, 1]]
    assert learner.run.steps == 12


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_agent_learns_to_remember_its_own_cue(algorithm, tmp_path):
    settings = {"recurrent": True, "recurrent_size": 16, "lr": 0.01, "gamma": 0.9}
    settings |= (
        {"minibatch_size": 32, "steps_per_update": 32}
        if algorithm == "dqn"
        else {"minibatch_size": 96}
    )
    train(small(algorithm, **settings), Shifts, steps=4_000, out=tmp_path)
    policy = minirl.load(tmp_path)
    assert minirl.evaluate(policy, Shifts, 20).mean_return == 1
    policy.network.advance = passes = Mock(wraps=policy.network.advance)
    assert [play(policy, Shifts(), seed) for seed in range(10)] == [[1, 1, 1]] * 10
    assert passes.call_count == 10 * 5  # one for each step, however many agents act


def zombies():
    """A game that PettingZoo ships, in which agents die one by one."""
    with warnings.catch_warnings(action="ignore"):
        from pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies import (
            parallel_env,
            raw_env,
        )
    is_renamed = "spawn_delay" in inspect.signature(raw_env).parameters  # after PettingZoo 1.25
    return parallel_env(max_cycles=40, **{"spawn_delay" if is_renamed else "spawn_rate": 2})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_real_pettingzoo_game_trains_and_is_played_from_its_checkpoint(algorithm, tmp_path):
    train(small(algorithm, recurrent=True, num_envs=1), zombies, out=tmp_path)
    policy = minirl.load(tmp_path)
    assert minirl.evaluate(policy, zombies, 1).mean_return == np.mean(play(policy, zombies(), 0))


def test_agents_with_different_spaces_are_refused():
    class Mixed(Shifts):
        def action_space(self, agent):
            return Discrete(len(agent))

    with pytest.raises(EnvError, match="'early' and 'late' have different spaces"):
        train(small("ppo"), Mixed)


def test_resetting_one_agent_leaves_the_others_memory():
    policy = train(small("ppo", recurrent=True), "Pendulum-v1", steps=1)
    player, both = minirl.Player(policy), {"red": np.ones(3), "blue": np.ones(3)}
    first, second = (player.act_many(both)["red"] for _ in range(2))
    player.reset("red")
    third = player.act_many(both)
    assert third["red"] == first != second
    assert third["blue"] not in (first, second)
    player.reset()
    assert player.act_many(both) == {"red": first, "blue": first}


class Team:
    """In RLlib's style. One agent leaves after a step, and `ending` ends the game after three."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, ending="terminated"):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"leaver": [0], "stayer": [0]}, {}

    def step(self, actions):
        assert set(actions) == ({"stayer"} if self.time else {"leaver", "stayer"})
        self.time += 1
        flags = {name: {"__all__": False} for name in ("terminated", "truncated")}
        flags[self.ending]["__all__"] = self.time == 3
        flags["terminated"] |= {"leaver": True} if self.time == 1 else {}
        rewards = {agent: {"leaver": 10, "stayer": 1}[agent] for agent in actions}
        return {agent: [self.time] for agent in actions}, rewards, *flags.values(), {}


class TeamWithSpacesByAgent(Team):
    observation_space = Dict(leaver=Team.observation_space, stayer=Team.observation_space)
    action_space = Dict(leaver=Team.action_space, stayer=Team.action_space)


class TeamWithListedAgents(Team):
    observation_space = action_space = None
    possible_agents = agents = ("leaver", "stayer")
    observation_spaces = dict.fromkeys(agents, Team.observation_space)
    action_spaces = dict.fromkeys(agents, Team.action_space)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("kind", [Team, TeamWithSpacesByAgent, TeamWithListedAgents])
def test_all_ends_the_episode_of_whoever_is_left(kind, ending):
    with learner_for(small("ppo", num_envs=1, rollout_length=4), lambda: kind(ending)) as learner:
        rows = learner.run.collect()
    assert rows["valid"].T.tolist() == [[1, 0, 0, 0, 1], [1, 1, 1, 0, 1]]
    assert rows["obs"][:, 1, 0].tolist() == [0, 1, 2, 3, 0]
    expected = {"terminated": [[0, 0]], "truncated": []}
    expected[ending].append([2, 1])
    assert {name: np.argwhere(rows[name]).tolist() for name in expected} == expected


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_evaluation_gives_each_agents_return(algorithm, tmp_path):
    policy = train(small(algorithm, eval_every_steps=100), Team, out=tmp_path)
    result = minirl.evaluate(policy, Team, 2)
    assert result.agent_returns == {"leaver": [10, 10], "stayer": [3, 3]}
    line = next(line for line in read_metrics(tmp_path) if "eval_return" in line)
    assert [line[f"eval_return{of}"] for of in ("", "/leaver", "/stayer")] == [6.5, 10, 3]


class Bonuses(Team):
    """The leaver acts once, and is paid 4 and 8 later on. The joiner gets 16 before it acts."""

    possible_agents = "leaver", "stayer", "joiner"

    def __init__(self, length=6):
        self.length = length

    def step(self, actions):
        self.time += 1
        rewards = dict.fromkeys(actions, 1)
        rewards |= {1: {"joiner": 16}, 3: {"leaver": 4}, self.length: {"leaver": 8}}.get(
            self.time, {}
        )
        present = ["stayer", "joiner"] if self.time > 1 else actions
        ended = {"__all__": self.time == self.length, "leaver": self.time == 1}
        return {agent: [self.time] for agent in present}, rewards, ended, {}, {}


@pytest.mark.parametrize(("length", "workers"), [(1, 0), (2, 0), (5, 1), (64, 0)])
def test_a_reward_goes_to_the_last_action_in_whichever_rollout_that_was(
    length, workers, monkeypatch
):
    monkeypatch.setattr("minirl.runner.late_rewards.TRIAL_STEPS", 4)
    config = small("ppo", num_envs=2, rollout_length=length, env_workers=workers)
    with learner_for(config, Bonuses) as learner:
        rollouts = [learner.run.collect() for _ in range(-(-21 // length))]
    rows = np.concatenate([rollout[:-1] for rollout in rollouts])[:21]
    game = [[13, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0], [0, 0, 17, 1, 1, 1, 0]]
    assert rows["reward"].T.tolist() == np.tile(game, (2, 3)).tolist()
    assert rows["log_prob"][rows["valid"]].max() < 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_late_rewards_are_learned_and_reported(algorithm):
    class Delayed(Bonuses):
        """The leaver's one action decides its pay at the end."""

        def step(self, actions):
            self.choice = actions.get("leaver", getattr(self, "choice", 0))
            obs, _, *rest = super().step(actions)
            return obs, {"leaver": self.choice * (self.time == self.length)}, *rest

    config = small(algorithm, rollout_length=4, lr=0.01, recurrent=True)
    policy = train(config, Delayed, 1_500)
    assert minirl.evaluate(policy, Delayed, 1).agent_returns["leaver"] == [1]
    paid = minirl.evaluate(policy, Bonuses, 1).agent_returns
    assert paid == {"leaver": [13], "stayer": [6], "joiner": [20]}


def test_a_reward_that_could_come_at_any_time_is_refused(monkeypatch):
    monkeypatch.setattr("minirl.runner.late_rewards.MAX_STEPS_AHEAD", 20)
    with pytest.raises(EnvError, match="End the game sooner"):
        train(small("ppo"), partial(Bonuses, length=-1))


def test_agents_that_take_turns_are_not_read_as_leaving():
    class Alternating(Team):
        def step(self, actions):
            return {"stayer": [1]}, {}, {"__all__": False}, {"__all__": False}, {}

    with pytest.raises(EnvError, match=r"agent 'leaver'.*observation at every step"):
        train(small("ppo"), Alternating)
