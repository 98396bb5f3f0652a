"""Short trainings that show whether a mutant changes anything. They share nothing with the checks.

Each set runs in a new process, which imports minirl only once it knows which copy to take.
"""

import multiprocessing
import sys
import warnings

import gymnasium as gym
import numpy as np

PACKAGES = "minirl", "stable_baselines3", "sb3_contrib"
ROUNDING = 1e-4  # a weight that moves by less has not changed

SHARED = dict(steps=384, seed=1, num_envs=4, rollout_length=16, minibatch_size=32, gamma=0.9)
SHARED |= dict(lr=3e-3, epochs=2, entropy_coef=0.05, epsilon=0.5, replay_capacity=256)
# Each is a case's fields, whether actions are continuous, and settings. The plainest come first.
SCENARIOS = [
    (dict(algorithm="ppo"), False, {}),
    (dict(algorithm="dqn"), False, {}),
    (dict(algorithm="appo"), False, {}),
    (dict(algorithm="ppo"), True, {}),
    (dict(algorithm="ppo"), False, dict(value_clip=0.05, target_kl=0.002)),
    (dict(algorithm="ppo"), False, dict(normalize_observations=True, normalize_rewards=True)),
    (dict(algorithm="dqn"), False, dict(final_epsilon=0.1, target_tau=0.5)),
    (dict(algorithm="dqn", n_step=3), False, {}),
    (dict(algorithm="dqn", prioritized=True), False, {}),
    (dict(algorithm="ppo", masked=True), False, {}),
    (dict(algorithm="dqn", masked=True), False, {}),
    (dict(algorithm="ppo", recurrent=True), False, {}),
    (dict(algorithm="dqn", recurrent=True, prioritized=True), False, {}),
]


class Drift(gym.Env):
    """Random observations and masks, rewards that depend on the action, and both kinds of end."""

    def __init__(self, masked, continuous, actions):
        self.masked, self.actions = masked, actions
        self.action_space = gym.spaces.Box(-1, 1, (2,)) if continuous else gym.spaces.Discrete(3)
        self.observation_space = seen = gym.spaces.Box(-1, 1, (4,))
        if masked:
            mask = gym.spaces.Box(0, 1, (3,), np.int8)
            self.observation_space = gym.spaces.Dict(observation=seen, action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        self.actions.extend(np.ravel(action).tolist())
        reward, luck = float(self.seen[0] * np.sum(action)), self.np_random.random()
        return self._observe(), reward, luck < 0.1, luck > 0.9, {}

    def _legal(self):
        return np.arange(3) != self.seen[:3].argmax()

    def _observe(self):
        self.seen = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        mask = self._legal().astype(np.int8)
        return {"observation": self.seen, "action_mask": mask} if self.masked else self.seen


def in_a_new_process(function, *arguments, seconds=20):
    """What it returns, or None if it raises, dies or hangs."""
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "matplotlib.pyplot"])
    with context.Pool(1) as pool:
        try:
            return pool.apply_async(function, arguments).get(seconds)
        except Exception:
            return None


def baselines(adapter):
    """For each scenario that applies: (itself, its case, its numbers), and the lines it ran.

    A line is known by its module's name, since two processes can spell one file's path differently.
    """
    lines, found = set(), []

    def note(frame, event, _):
        lines.add((frame.f_globals["__name__"], frame.f_lineno))
        return note

    def enter(frame, event, _):
        return note if frame.f_globals.get("__name__", "").startswith(PACKAGES) else None

    _train(adapter, SCENARIOS[0])  # imports are slow under a trace
    sys.settrace(enter)
    for scenario in SCENARIOS:
        lines.clear()
        case, numbers = _train(adapter, scenario)
        if numbers is not None:
            found.append(((scenario, case, numbers), set(lines)))
    return found


def changed_cases(adapter, site, originals, most):
    """The first few cases whose training the copy under `site` changes."""
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    sys.path.insert(0, str(site))
    cases = []
    for scenario, case, expected in originals:
        if case not in cases and len(cases) < most:
            _, numbers = _train(adapter, scenario)
            assert np.isfinite(numbers).all()
            if numbers.shape != expected.shape or np.abs(numbers - expected).max() > ROUNDING:
                cases.append(case)
    return cases


def _train(name, scenario):
    """-> the case's name, and every action and final weight. Nothing if the case is unsupported."""
    from minirl.adapters import load
    from minirl.testing import Case, Task

    warnings.simplefilter("ignore")
    (fields, continuous, settings), adapter, actions = scenario, load(name), []
    case = Case(**fields)
    if adapter.unsupported(case) or (name == "sb3" and (case.masked or case.recurrent)):
        return str(case), None
    task = Task(case, lambda: Drift(case.masked, continuous, actions), **SHARED | settings)
    agent = adapter.train(task)
    network = agent.model.policy if name == "sb3" else agent.policy.network
    weights = [weight.detach().numpy().ravel() for weight in network.parameters()]
    return str(case), np.concatenate([actions, *weights])
