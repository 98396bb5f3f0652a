"""The source of each trainer that the audit is tried on, with edits.

Those of minirl/standalone/ get small sizes, and settings unlike any default that the audit might
guess. Those of trainers/ have another paper, or another way to lay out experience.
"""

import re
from pathlib import Path

import minirl.standalone

HERE, STANDALONE = Path(__file__).parent, Path(minirl.standalone.__file__).parent
BOARD = '''
class Board(gym.Env):
    observation_space, action_space = Box(-1, 1, (6,)), Discrete(5)

    def action_masks(self):
        """The audit answers in its place."""


gym.register("Board-v0", Board, disable_env_checker=True)


class Rows('''
MASKS = [("\nclass Rows(", BOARD)]
# Both are quicker than the real way, with a new Python for each process.
FORKED_ACTORS = [('"spawn"', '"fork"')]
FORKED_LEARNERS = [
    ('"gloo")', '"gloo", rank=rank, world_size=2, store=dist.FileStore("store", 2))'),
    (
        "    train(Config(",
        "    os.environ['GLOO_SOCKET_IFNAME'] = 'lo0' if os.uname()[0] == 'Darwin' else 'lo'\n"
        "    os.environ.update(WORLD_SIZE='2', RANK=str(int(not os.fork())))\n"
        "    train(Config(",
    ),
]
SMALL = dict(hidden_size=16, steps=1_000_000)
APPO = dict(gamma=0.95, lam=0.9, rho_max=1.5, clip=0.3, entropy_coef=0.02, reward_scale=1.0)
APPO |= dict(num_envs=16, rollout_length=20, buffer_batches=1, epochs=3, target_every_updates=5)
DQN = dict(gamma=0.9, n_step=1, epsilon=0.6, exploration_steps=1, learning_starts=400)
SEQUENCES = dict(recurrent=True, burn_in=2, sequence_length=4, priority_mix=0.7, env="Board-v0")
SEQUENCES |= dict(alpha=0.8, beta=0.5, num_envs=16, minibatch_size=96, target_every_updates=8)
UNIFORM = dict(alpha=0.0, beta=0.0, minibatch_size=160, target_every_updates=10)
# The file, its defaults, and its edits
SET_UPS = {
    "appo": ("appo", APPO | dict(env="Acrobot-v1"), FORKED_ACTORS),
    "sequence_dqn": ("dqn", DQN | SEQUENCES, MASKS),
    "parallel_dqn": ("dqn", DQN | UNIFORM, FORKED_LEARNERS),
}


def edited(trainer, edits=(), seed=0):
    if trainer in SET_UPS:
        name, defaults, own_edits = SET_UPS[trainer]
        source, edits = standalone(name, **SMALL, **defaults, seed=seed), [*own_edits, *edits]
    else:
        source = (HERE / "trainers" / f"{trainer}.py").read_text()
    return with_edits(source.replace("SEED = 0", f"SEED = {seed}"), edits)


def standalone(name, **defaults):
    source = (STANDALONE / f"{name}.py").read_text()
    for setting, value in defaults.items():
        source, count = re.subn(rf"(?m)^(    {setting}: \w+ = ).*", rf"\g<1>{value!r}", source)
        assert count == 1, setting
    return source


def with_edits(source, edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source
