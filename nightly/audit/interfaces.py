"""Correct trainers whose envs are unlike gymnasium's, or that use more of an env than its steps."""

from nightly.audit.correct import Small

DQN, PPO = dict(gamma=0.95, n_step=1), dict(gamma=0.97, gae_lambda=0.9, clip=0.25)
STEP = "reached, reward, terminated, truncated, _ = env.step(action)"
GAME = """class Game:
    {spaces}

    def reset(self):
        return {first}

    def step(self, action):
        return {results}


class Dueling("""
SPACES = "observation_space, action_space = {}, gym.spaces.Discrete(3)"
BOX = "gym.spaces.Box(-1, 1, (6,))"
WITHOUT_INFO = [
    ("obs, window = env.reset()[0], []", "obs, window = env.reset(), []"),
    ("obs = env.reset()[0] if", "obs = env.reset() if"),
]
TEAM = """class Team:
    possible_agents = [f"agent {i}" for i in range(ENVS)]

    def observation_space(self, agent):
        return gym.spaces.Box(-1, 1, (4,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self):
        return dict.fromkeys(self.possible_agents, np.zeros(4)), {}

    def step(self, actions):
        flags = dict.fromkeys(actions, False)
        return self.reset()[0], dict.fromkeys(actions, 1.0), flags, flags, {}


def mlp("""
ONE_TEAM = [
    ("def mlp(", TEAM),
    ("[gym.make(ENV) for _ in range(ENVS)]", "Team()"),
    ("Agent(envs[0])", "Agent(gym.make(ENV).unwrapped)"),
    ("[env.reset()[0] for env in envs]", "[*envs.reset()[0].values()]"),
    (
        "[env.step(one) for env, one in zip(envs, sent.numpy())]",
        "zip(*(part.values() for part in envs.step(dict(zip(envs.agents, sent.numpy())))[:4]))",
    ),
    (
        "tensor([env.reset()[0] if e else o for env, e, o in zip(envs, ended, reached)])",
        "reached if envs.agents else tensor([*envs.reset()[0].values()])",
    ),
]


def on_a_game(edits, settings=DQN, **parts):
    game = [("class Dueling(", GAME.format(**parts)), ('gym.make("Acrobot-v1")', "Game()")]
    return Small("rainbow_dqn", "dqn", settings, game + edits, options=["--env=Game"])


def encoded(code):
    """The DQN's edits, for observations that it turns into six numbers by that code."""
    return [
        (STEP, f"{STEP}\n        reached = encode(reached)"),
        ("obs, window = env.reset()[0], []", "obs, window = encode(env.reset()[0]), []"),
        ("obs = env.reset()[0] if", "obs = encode(env.reset()[0]) if"),
        ("def main():", f"def encode(obs):\n    return {code}\n\n\ndef main():"),
    ]


INTERFACES = {
    "four-results": on_a_game(
        [
            *WITHOUT_INFO,
            (
                STEP,
                "reached, reward, done, info = env.step(action)\n"
                '        truncated = info.get("TimeLimit.truncated", False)\n'
                "        terminated = done and not truncated",
            ),
        ],
        spaces=SPACES.format(BOX),
        first="np.zeros(6, np.float32)",
        results='self.reset(), 1, False, {"TimeLimit.truncated": False}',
    ),
    "game-without-spaces": on_a_game(
        [*WITHOUT_INFO, (STEP, "reached, reward, terminated, truncated = *env.step(action), 0")],
        spaces="",
        first="np.zeros(6, np.int64)",
        results="self.reset(), 1, False",
    ),
    "text-in-the-observation": on_a_game(
        encoded('obs["state"]'),
        spaces=SPACES.format(f"gym.spaces.Dict(state={BOX}, mission=gym.spaces.Text(9))"),
        first=None,
        results=None,
    ),
    "discrete-observation-in-bits": on_a_game(
        [
            *encoded("np.float32([obs >> bit & 1 for bit in range(6)])"),
            ("0.3, 0.7, 0.5", "0.3, 0, 0"),
            ("= 600, 400", "= 4000, 400"),
        ],
        spaces=SPACES.format("gym.spaces.Discrete(20)"),
        first=None,
        results=None,
    ),
    "reads-info-and-shapes-its-reward": on_a_game(
        [
            (
                STEP,
                STEP.replace("_ =", "info =")
                + '\n        reward -= abs(reached[0]) * info["cost"]',
            )
        ],
        DQN | dict(reward_transform="shaped", reward_scale=1),
        spaces=SPACES.format(BOX),
        first="np.zeros(6, np.float32), {}",
        results='self.reset()[0], 1, False, False, {"cost": 2}',
    ),
    "counts-its-own-steps": Small(
        "rainbow_dqn",
        "dqn",
        DQN,
        [
            ('"Acrobot-v1"', '"Acrobot-v1", max_episode_steps=60'),
            ("obs, window = env.reset()[0], []", "obs, window, age = env.reset()[0], [], 0"),
            (
                "        window.append(",
                "        terminated, age = ended and age < 59, (age + 1) * (not ended)\n"
                "        window.append(",
            ),
        ],
    ),
    "ignores-an-ending-that-its-env-lacks": on_a_game(
        [(STEP, STEP.replace("terminated", "_") + "\n        terminated = False")],
        spaces=SPACES.format(BOX),
        first=None,
        results="self.reset()[0], 1, False, self.is_late, {}",
    ),
    "agents-in-dicts": Small("vector_ppo", "ppo", PPO, ONE_TEAM, options=["--env=Team"]),
}
