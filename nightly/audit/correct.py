"""Correct trainers, each with the settings that it is given, as the audit should read them."""

import json
import sys
from functools import partial
from itertools import combinations
from typing import NamedTuple

import minirl
from nightly.audit.planted import HERE, assert_clean, audit, audit_function, write_trainer


class Small(NamedTuple):
    """A trainer of sources.py, with edits that are choices and not faults."""

    trainer: str
    algorithm: str
    settings: dict
    edits: tuple = ()
    arguments: tuple = ()
    options: tuple = ()

    def check(self, folder, seed=0):
        write_trainer(folder, self.trainer, self.edits, seed)
        report = audit(folder, *self.arguments, options=[f"--seed={seed}", *self.options])
        assert_clean(report, self.algorithm, **self.settings)


class Reference(NamedTuple):
    algorithm: str
    given: dict
    settings: dict

    def check(self, folder, seed=0):
        given = {"env": "CartPole-v1", "steps": 1_000_000, "out": "run", "seed": seed} | self.given
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in given.items()
        ]
        command = sys.executable, "-m", "minirl", "train", self.algorithm, *flags
        report = audit(folder, options=[f"--seed={seed}"], command=command)
        assert_clean(report, self.algorithm, **self.settings)


class Featured(NamedTuple):
    """The reference with some features switched on, audited from Python."""

    algorithm: str
    features: tuple
    given: dict
    settings: dict

    def check(self, folder, seed=0):
        given = self.given | dict(hidden_sizes=(16,), threads=1)
        settings, learners = dict(self.settings), 1 + ("2learners" in self.features)
        if "recurrent" in self.features:
            given |= dict(
                recurrent=True, recurrent_size=16, recurrent_cell=("lstm", "gru")[seed % 2]
            )
            settings |= dict(initial_state="stored", burn_in=0)
        if "recurrent" in self.features and self.algorithm == "dqn":
            sequences = dict(sequence_length=5, burn_in=3, priority_mix=0.8)
            given, settings = given | sequences | dict(minibatch_size=96), settings | sequences
        settings |= dict(learners=2) if learners > 1 else {}
        config = getattr(minirl, self.algorithm.upper())(**given)
        train = partial(
            minirl.train, config, steps=10**6, seed=seed, learners=learners, progress=False
        )
        found = audit_function(train, masked="masked" in self.features, seed=seed)
        if self.algorithm == "dqn":  # importance weights hide a row's share
            found["results"] = [
                r
                for r in found["results"]
                if (r["rule"], r["verdict"]) != ("row_weights", "unread")
            ]
        assert_clean(found, self.algorithm, **settings)


class SB3(NamedTuple):
    algorithm: str
    env: str
    given: dict
    settings: dict

    def run(self, folder, seed=0):
        given = json.dumps(self.given | {"seed": seed})
        command = sys.executable, HERE / "trainers" / "library.py", self.algorithm, self.env, given
        return audit(folder, options=[f"--seed={seed}"], command=command)

    def check(self, folder, seed=0):
        assert_clean(
            self.run(folder, seed),
            self.algorithm.lower().removeprefix("maskable").removeprefix("recurrent"),
            **self.settings,
        )


SB3_GIVEN = dict(envs=8, n_steps=64, batch_size=256, n_epochs=8, gamma=0.98, ent_coef=0.02)
SB3_READ = dict(gamma=0.98, gae_lambda=0.95, clip=0.2, entropy_coef=0.02, epochs=8)
OFF_POLICY_GIVEN = dict(gamma=0.97, tau=0.02, batch_size=64, policy_kwargs=dict(net_arch=[16]))
OFF_POLICY_READ = dict(gamma=0.97, n_step=1, target_tau=0.02)

# Each of these is audited on 20 seeds every night.
LIBRARIES = {
    "reference-ppo": Reference(
        "ppo",
        dict(gamma=0.98, lam=0.9, clip=0.3, entropy_coef=0.02, value_coef=0.7, value_clip=0.4),
        dict(
            gamma=0.98, gae_lambda=0.9, clip=0.3, entropy_coef=0.02, value_coef=0.7, value_clip=0.4
        )
        | dict(advantage_normalization="rollout", reward_transform="running", epochs=4),
    ),
    "reference-dqn": Reference(
        "dqn",
        dict(gamma=0.98, n_step=4, target_every_steps=400, loss="huber"),
        dict(gamma=0.98, n_step=4, target_period=400, target_tau=1, double_q=True, dueling="mean")
        | dict(loss="huber", prioritized=True, importance_exponent=0.24),
    ),
    "sb3-ppo": SB3(
        "PPO",
        "CartPole-v1",
        dict(
            envs=8,
            n_steps=64,
            n_epochs=5,
            gamma=0.98,
            gae_lambda=0.9,
            clip_range=0.3,
            ent_coef=0.02,
        ),
        dict(gamma=0.98, gae_lambda=0.9, clip=0.3, entropy_coef=0.02, value_coef=0.5, epochs=5)
        | dict(advantage_normalization="minibatch", value_clip=None, max_grad_norm=0.5),
    ),
    "sb3-a2c": SB3(
        "A2C",
        "Pendulum-v1",
        dict(envs=4, gamma=0.95, gae_lambda=0.8, ent_coef=0.03, vf_coef=0.25),
        dict(gamma=0.95, gae_lambda=0.8, entropy_coef=0.03, value_coef=0.25)
        | dict(advantage_normalization=None),
    ),
    "sb3-dqn": SB3(
        "DQN",
        "CartPole-v1",
        dict(gamma=0.97, target_update_interval=250, tau=0.5, batch_size=64)
        | dict(exploration_initial_eps=0.9),  # from 1, it falls too slowly to be seen
        dict(gamma=0.97, n_step=1, target_period=250, target_tau=0.5, double_q=False, dueling=None)
        | dict(loss="huber", prioritized=False, max_grad_norm=10),
    ),
    "sb3-sac": SB3(
        "SAC",
        "Arm-v0",
        OFF_POLICY_GIVEN | dict(target_entropy=-1.5),
        OFF_POLICY_READ | dict(learned_temperature=True, target_entropy=-1.5, policy_delay=1),
    ),
    "sb3-td3": SB3(
        "TD3",
        "Arm-v0",
        OFF_POLICY_GIVEN | dict(policy_delay=3, target_policy_noise=0.3, target_noise_clip=0.4),
        OFF_POLICY_READ | dict(policy_delay=3, target_noise=0.3, target_noise_clip=0.4),
    ),
    "sb3-ddpg": SB3(
        "DDPG", "Pendulum-v1", OFF_POLICY_GIVEN, OFF_POLICY_READ | dict(target_noise=0)
    ),
    "sb3-qrdqn": SB3(
        "QRDQN",
        "CartPole-v1",
        dict(gamma=0.97, target_update_interval=100, policy_kwargs=dict(n_quantiles=25)),
        dict(gamma=0.97, quantiles=25, huber_delta=1, target_period=100, double_q=False),
    ),
    "sb3-masked": SB3("MaskablePPO", "Board-v0", SB3_GIVEN, SB3_READ),
    "sb3-recurrent": SB3(
        "RecurrentPPO",
        "CartPole-v1",
        SB3_GIVEN | dict(policy_kwargs=dict(lstm_hidden_size=16)),
        SB3_READ | dict(initial_state="stored", burn_in=0),
    ),
    "sb3-processes": SB3(
        "PPO", "CartPole-v1", SB3_GIVEN | dict(envs=2, n_steps=256, processes=True), SB3_READ
    ),
}

# Each algorithm's settings, and what the audit should read of them.
REFERENCES = {
    "ppo": (
        dict(gamma=0.98, lam=0.9, clip=0.3, rollout_length=64, epochs=8),
        dict(gamma=0.98, gae_lambda=0.9, clip=0.3, entropy_coef=0.01, epochs=8),
    ),
    "appo": (
        dict(gamma=0.98, lam=0.9, rho_max=1.2, clip=0.3, target_every_updates=6, epochs=3),
        dict(gamma=0.98, critic_lambda=0.9, rho_max=1.2, c_max=1, clip=0.3, entropy_coef=0.01)
        | dict(vtrace_policy="target", target_ratio_max=2, target_period_updates=6),
    ),
    "dqn": (
        dict(gamma=0.98, target_every_steps=160, steps_per_update=16, minibatch_size=256)
        | dict(epsilon="linear:0.85,0.02,2e4"),  # from 1, it falls too slowly to be seen each time
        dict(gamma=0.98, n_step=3, double_q=True, dueling="mean", importance_exponent=0.24),
    ),
}
# A feature alone is audited on 20 seeds every night, and a combination on three.
COMBINATIONS = {
    "-".join([algorithm, *features]): Featured(algorithm, features, *settings)
    for algorithm, settings in REFERENCES.items()
    for count in range(algorithm != "appo", 4)
    for features in combinations(("masked", "recurrent", "2learners"), count)
}
