"""Correct trainers that differ from their paper in ways that are choices, and not faults."""

from nightly.audit.correct import SB3, SB3_GIVEN, SB3_READ, Reference, Small
from nightly.audit.planted import FAULTS

VECTOR = dict(gamma=0.97, gae_lambda=0.9, clip=0.25, entropy_coef=0.02, value_coef=0.5)
RAINBOW = dict(
    gamma=0.95, double_q=True, dueling="mean", prioritized=True, importance_exponent=0.35
)
RECURRENT = dict(gamma=0.95, gae_lambda=0.9, clip=0.2, entropy_coef=0.03, value_coef=0.5)
SEQUENCES = dict(burn_in=2, sequence_length=4, gradient_reach=4, priority_mix=0.7)
SEQUENCES |= dict(gamma=0.9, importance_exponent=0.4)
VTRACE = dict(gamma=0.95, critic_lambda=0.9, rho_max=1.5, c_max=1, vtrace_policy="target")
STANDARDIZE = "    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)\n"
NOISY = """
class Noisy(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.sigma = nn.Parameter(torch.full((outputs, inputs), 0.1))

    def forward(self, x):
        return F.linear(x, self.weight + self.sigma * torch.randn_like(self.sigma), self.bias)
"""
PROJECTION = """moved = (reward[:, None] + discount[:, None] * Z).clamp(-4, 4)
    shares = (1 - (moved[:, None] - Z[:, None]).abs() / 0.8).clamp(min=0)
    goal = (shares * future[:, None]).sum(2)"""
PENDULUM = "--env", "Pendulum-v1"
SOFT = dict(gamma=0.95, learned_temperature=True, target_entropy=-2, target_tau=0.02)
GAUSSIAN = "Normal(self.actor(obs), self.log_std.exp())"
# As TorchRL has them: each parameter is [twins, ...], and the actor's loss gets them detached.
STACKED_TWINS = """def stacked():
    pairs = zip(mlp(7, 1).parameters(), mlp(7, 1).parameters())
    return nn.ParameterList(torch.stack(pair).detach() for pair in pairs)


def values(critics, obs, action):
    inputs = torch.cat([obs, action], 1)
    critic = lambda *p: F.linear(F.linear(inputs, *p[:2]).tanh(), *p[2:])[:, 0]
    return torch.vmap(critic)(*critics)


def unused("""

CHOICES = {
    "vector": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(value_clip=0.3, value_clipping="pessimistic", max_grad_norm=0.5, epochs=4),
    ),
    "episodic": Small(
        "episodic_ppo",
        "ppo",
        dict(gamma=0.9, gae_lambda=0.8, critic_lambda=0, clip=0.15, reward_scale=0.1, loss="huber"),
    ),
    "rainbow": Small("rainbow_dqn", "dqn", RAINBOW | dict(n_step=1, target_period=120)),
    "recurrent": Small("recurrent_ppo", "ppo", RECURRENT | dict(initial_state="stored", burn_in=0)),
    "sequences": Small("sequence_dqn", "dqn", SEQUENCES | dict(initial_state="stored")),
    "asynchronous": Small(
        "appo",
        "appo",
        VTRACE | dict(clip=0.3, target_ratio_max=2, target_period_updates=5, policy_lag=6),
    ),
    "parallel": Small(
        "parallel_dqn",
        "dqn",
        dict(gamma=0.9, learners=2, target_period_updates=10),
        FAULTS["mean-of-means"].edits[:1],  # minibatches of unequal size
    ),
    "soft": Small("sac", "sac", SOFT),
    "soft-and-discrete": Small(
        "discrete_sac", "sac", dict(gamma=0.9, learned_temperature=True, target_period=20)
    ),
    "fixed-temperature-and-softplus": Small(
        "sac",
        "sac",
        dict(gamma=0.95, learned_temperature=False, temperature=0.15),
        [
            ("log_alpha.detach().exp()", "0.15"),
            ("    step(optimizers[2]", "    # step(optimizers[2]"),
            ("(1 - action**2 + 1e-6).log()", "2 * (np.log(2) - x - F.softplus(-2 * x))"),
        ],
    ),
    "alpha-in-its-own-loss-and-scaled-correction": Small(
        "sac",
        "sac",
        SOFT,
        [
            ("-(log_alpha *", "-(log_alpha.exp() *"),
            ("(1 - action**2 + 1e-6)", "(tensor(HIGH - LOW) / 2 * (1 - action**2) + 1e-6)"),
        ],
    ),
    "attached-temperature-and-saturated-actions": Small(
        "sac",
        "sac",
        SOFT,
        [("log_alpha.detach().exp()", "log_alpha.exp()"), ("2).exp())", "2).exp() * 2.5)")],
    ),
    "twins-in-one-tensor-and-one-backward": Small(
        "sac",
        "sac",
        SOFT,
        [
            ("def values(", STACKED_TWINS),
            ("nn.ModuleList([mlp(7, 1), mlp(7, 1)])", "stacked()"),
            ("step(optimizers[0], ", "critics_loss = ("),
            (
                "values(critics, obs, proposed)",
                "values([p.detach() for p in critics], obs, proposed)",
            ),
            ("step(optimizers[1], ", "step(optimizers[0], critics_loss + "),
            ("= critics.parameters(), actor", "= [*critics, *actor.parameters()], actor"),
        ],
    ),
    "another-distribution-before-the-draw": Small(
        "sac", "sac", SOFT, [("    x = policy", "    Normal(mean, log_std.exp())\n    x = policy")]
    ),
    "a-first-layer-for-the-action-and-a-stack-into-a-buffer": Small(
        "td3",
        "td3",
        dict(gamma=0.95, policy_delay=2),
        [
            ("nn.Linear(18, 16), nn.Linear(16, 1)", "nn.Linear(2, 16), nn.Linear(32, 1)"),
            (".relu(), action], 1)", ".relu(), self.second(action).relu()], 1)"),
            ("self.head(self.second(features).tanh())", "self.head(features)"),
            ("target_critics]).amin(0)", "target_critics], out=torch.empty(2, BATCH)).amin(0)"),
        ],
    ),
    "a-softmax-that-is-not-used": Small(
        "distributional_dqn",
        "c51",
        dict(gamma=0.95, target_tau=1),
        [("        q = self.value(", "        advantages.softmax(2)\n        q = self.value(")],
    ),
    "target-networks-left-in-the-graph": Small(
        "td3",
        "td3",
        dict(gamma=0.95),
        [("    with torch.no_grad():\n        noise", "    if True:\n        noise")],
    ),
    "updates-during-the-random-steps": Small(
        "sac", "sac", SOFT, [("if count >= WARM_UP:", "if count >= WARM_UP - 150:")]
    ),
    "no-target-actor": Small(
        "td3",
        "td3",
        dict(gamma=0.95, target_actor=False),
        [("target_actor(reached)", "actor(reached)")],
    ),
    "actors-a-rollout-behind": Small(
        "vector_ppo",
        "ppo",
        VECTOR,
        [
            (
                "    for _ in range(500):",
                "    obs, waiting = collect(agent, envs, obs)\n    for _ in range(500):",
            ),
            (
                "obs, (seen, actions, log_probs, values, *rest) = collect(agent, envs, obs)",
                "seen, actions, log_probs, values, *rest = waiting\n"
                "        obs, waiting = collect(agent, envs, obs)",
            ),
        ],
        options=["--expect", "policy_lag=17"],  # a round has 16 updates, and an epoch 4
    ),
    "running-value-normalizer": Small(
        "vector_ppo",
        "ppo",
        dict(gamma=0.97, gae_lambda=0.9, reward_scale=1, return_normalization="running"),
        [
            ("    for _ in range(500):", "    mean, std = 0, 1\n    for _ in range(500):"),
            (
                "        advantages = estimate(",
                "        values, rest[0] = values * std + mean, rest[0] * std + mean\n"
                "        advantages = estimate(",
            ),
            (
                "returns = advantages + values\n",
                "returns = advantages + values\n"
                "        mean, std = (mean + returns.mean()) / 2, (std + returns.std()) / 2\n"
                "        returns = (returns - mean) / std\n",
            ),
            (
                "torch.max((values - returns) ** 2, (held - returns) ** 2)",
                "((values - returns) ** 2)",
            ),
        ],
    ),
    "twin-delayed": Small(
        "td3", "td3", dict(gamma=0.95, policy_delay=2, target_noise=0.25, target_noise_clip=0.4)
    ),
    "critics-targets-not-delayed": Small(
        "td3",
        "td3",
        dict(gamma=0.95, policy_delay=2, target_period=1),
        [
            ("        for own, other", "    for own, other"),
            ("            own.data", "        own.data"),
        ],
    ),
    "actions-stored-as-tensors": Small(
        "td3",
        "td3",
        dict(gamma=0.95, target_noise=0.25),
        [
            ("HIGH).numpy()", "HIGH)"),
            ("env.step(action)", "env.step(action.numpy())"),
            ("zip(*rows))\n", "zip(*rows))\n    action = torch.stack([row[1] for row in rows])\n"),
        ],
    ),
    "deterministic": Small("td3", "ddpg", dict(gamma=0.95, target_noise=0), (), ("--ddpg",)),
    "monte-carlo": Small(
        "reinforce",
        "reinforce",
        dict(gamma=0.9, rewards_to_go=True, return_normalization="rollout"),
    ),
    "baseline": Small(
        "reinforce", "reinforce", dict(gamma=0.9, return_normalization=None), (), ("--baseline",)
    ),
    "whole-episodes-return": Small(
        "reinforce",
        "reinforce",
        dict(gamma=0.9, rewards_to_go=False),
        [("(returns - returns.mean()) / (returns.std(correction=0) + 1e-8)", "returns[0]")],
    ),
    "categorical": Small(
        "distributional_dqn",
        "c51",
        dict(gamma=0.95, atoms=21, v_min=-3, v_max=5, double_q=True, dueling="mean"),
    ),
    "quantiles": Small(
        "distributional_dqn", "qrdqn", dict(gamma=0.95, quantiles=21), (), ("--quantiles",)
    ),
    "all-of-rainbow": Small(
        "rainbow_dqn",
        "c51",
        RAINBOW | dict(n_step=3, v_max=4, noisy_layers=True),
        [
            ("random.random() < EPSILON", "False"),
            ("nn.Linear(16, 1), nn.Linear(16, 3)", "Noisy(16, 11), Noisy(16, 33)"),
            ("class Dueling", NOISY + "Z = torch.linspace(-4, 4, 11)\n\n\nclass Dueling"),
            ("self.advantage(features)", "self.advantage(features).view(-1, 3, 11)"),
            ("self.value(features) +", "(self.value(features).view(-1, 1, 11) +"),
            ("mean(-1, keepdim=True)", "mean(1, keepdim=True)).softmax(2)"),
            ("online(reached).argmax(1, keepdim=True)", "(online(reached) @ Z).argmax(1)"),
            (".gather(1, best).squeeze(1)", "[range(BATCH), best]"),
            ("goal = reward + discount * future", PROJECTION),
            (".gather(1, action.long()[:, None]).squeeze(1)", "[range(BATCH), action.long()]"),
            ('F.smooth_l1_loss(q, goal, reduction="none")', "(losses := -(goal * q.log()).sum(1))"),
            ("(goal - q).detach()", "losses.detach()"),
            (
                "online(torch.from_numpy(obs)).argmax()",
                "(online(torch.from_numpy(obs)) @ Z).argmax()",
            ),
        ],
        ("--n", "3"),
    ),
    "q-lambda": Small("pqn", "pqn", dict(gamma=0.95, critic_lambda=0.65, epochs=4)),
    "beta": Small(
        "vector_ppo",
        "ppo",
        VECTOR,
        [
            ("self.log_std = nn.Parameter(torch.zeros(outputs))", "self.actor = mlp(3, 2)"),
            (GAUSSIAN, "torch.distributions.Beta(*(self.actor(obs).exp() + 1).chunk(2, -1))"),
            ("action.clamp(-2, 2)", "4 * action - 2"),
        ],
        PENDULUM,
    ),
    "bernoulli": Small(
        "vector_ppo",
        "ppo",
        VECTOR,
        [
            ("else env.action_space.n", "else 1"),
            (
                "Categorical(logits=self.actor(obs))",
                "torch.distributions.Bernoulli(logits=self.actor(obs)[:, 0])",
            ),
            ("else action\n        results", "else action.long()\n        results"),
        ],
    ),
    "squashed-gaussian": Small(
        "vector_ppo",
        "ppo",
        dict(gamma=0.97, gae_lambda=0.9, clip=0.25),
        [
            (GAUSSIAN, f"TransformedDistribution({GAUSSIAN}, TanhTransform())"),
            (
                "import Categorical, Normal",
                "import Categorical, Normal, TanhTransform, TransformedDistribution",
            ),
            ("policy.entropy().sum(-1)", "policy.base_dist.entropy().sum(-1)"),
            ("action.clamp(-2, 2)", "2 * action"),
        ],
        PENDULUM,
    ),
    "masked-probabilities": Small(
        "recurrent_ppo",
        "ppo",
        RECURRENT,
        [("logits=logits.masked_fill(~mask, -torch.inf)", "logits.softmax(-1) * mask")],
    ),
    "added-mask-and-packed-sequences": Small(
        "recurrent_ppo",
        "ppo",
        RECURRENT,
        [
            ("logits.masked_fill(~mask, -torch.inf)", "logits - 1e9 * ~mask"),
            (
                "features, (h, c) = self.lstm(self.encoder(obs).tanh(), (",
                "lengths = obs.any(2).sum(0)\n"
                "        packed = pack(self.encoder(obs).tanh(), lengths, enforce_sorted=False)\n"
                "        features, (h, c) = self.lstm(packed, (",
            ),
            ("self.head(features)", "self.head(nn.utils.rnn.pad_packed_sequence(features)[0])"),
            ("import pad_sequence", "import pack_padded_sequence as pack, pad_sequence"),
        ],
    ),
    "sequences-from-zero": Small(
        "sequence_dqn",
        "dqn",
        SEQUENCES | dict(initial_state="zero"),
        [("window.state[0]", "0 * window.state[0]")],
    ),
    "impala": Small(
        "appo",
        "impala",
        VTRACE | dict(vtrace_policy="learner"),
        [
            FAULTS["no-target-policy"].edits[0],
            FAULTS["impala-advantage-unweighted"].edits[1],
        ],
    ),
    "lag-without-a-target-network": Small(
        "appo",
        "appo",
        VTRACE | dict(vtrace_policy="learner"),
        FAULTS["no-target-policy"].edits,
    ),
    "actor-in-a-thread": Small(
        "appo",
        "appo",
        VTRACE,
        [
            ("import multiprocessing", "import multiprocessing, threading"),
            ("context.Process(", "threading.Thread("),
            ("its_end.close()", "pass"),
        ],
    ),
    "gaussian-kl-penalty": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(kl_coef=0.3, advantage_normalization=None),
        [
            (STANDARDIZE, ""),
            (
                "    optimizer.zero_grad()",
                "    loss += 0.3 * (ratio - 1 - ratio.log()).mean()\n    optimizer.zero_grad()",
            ),
        ],
        PENDULUM,
    ),
    "kl-penalty-that-dwarfs-the-rest": Small(
        "vector_ppo",
        "ppo",
        dict(gamma=0.97, clip=0.25),
        [
            (
                "    optimizer.zero_grad()",
                "    loss += 100 * (ratio - 1 - ratio.log()).mean()\n    optimizer.zero_grad()",
            )
        ],
    ),
    "wide-upper-and-dual-clip": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(clip_above=0.4),
        [
            ("1 + CLIP)", "1.4)"),
            ("min(ratio * advantages,", "min(ratio.clamp(max=2.5) * advantages,"),
        ],
    ),
    "sum-times-one-over-the-rows": Small(
        "vector_ppo", "ppo", VECTOR, [("entropy.mean()", "(entropy.sum() * (1 / BATCH))")]
    ),
    "shaped-rewards": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(reward_transform="clip", reward_scale=0.5, reward_shift=-0.1),
        [("deltas = rewards +", "deltas = rewards.clamp(-1, 1) / 2 - 0.1 - 3 * terminated +")],
    ),
    "standardized-returns": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(return_normalization="rollout"),
        [
            (
                "        columns = [c",
                "        returns = (returns - returns.mean()) / returns.std()\n"
                "        columns = [c",
            )
        ],
    ),
    "accumulated-gradients": Small(
        "vector_ppo",
        "ppo",
        VECTOR | dict(backwards_per_step=2),
        [
            (
                "    optimizer.zero_grad()\n    loss.backward()\n",
                "    (loss / 2).backward()\n"
                "    update.calls = getattr(update, 'calls', 0) + 1\n"
                "    if update.calls % 2:\n        return\n",
            ),
            ("    optimizer.step()\n", "    optimizer.step()\n    optimizer.zero_grad()\n"),
        ],
    ),
    "polyak-rescaled-three-steps": Small(
        "rainbow_dqn",
        "dqn",
        dict(gamma=0.95, n_step=3, value_rescaling=True, target_tau=0.01, target_period=1),
        [
            ("step % PERIOD == 0", "step > WARM_UP"),
            (
                "target.load_state_dict(online.state_dict())",
                "for own, other in zip(target.parameters(), online.parameters()):\n"
                "                own.data.lerp_(other.data, 0.01)",
            ),
            (
                "    goal = reward + discount * future\n",
                "    root = ((1 + 4e-3 * (future.double().abs() + 1.001)).sqrt() - 1) / 2e-3\n"
                "    goal = reward + discount * future.sign() * (root**2 - 1).float()\n"
                "    goal = goal.sign() * ((goal.abs() + 1).sqrt() - 1) + 1e-3 * goal\n",
            ),
        ],
        ("--n", "3"),
    ),
    "gaussian-of-three-dimensions": Small(
        "vector_ppo",
        "ppo",
        VECTOR,
        FAULTS["log-probabilities-averaged"].edits[:1],
        PENDULUM,
    ),
    "shrinking-clip": Small(
        "vector_ppo",
        "ppo",
        dict(clip=0.25, clip_above="unread", kl_stop=None),
        [
            (
                "        returns = advantages",
                "        globals()['CLIP'] *= 0.9995\n        returns = advantages",
            )
        ],
    ),
    "kl-stop": Small(
        "vector_ppo",
        "ppo",
        VECTOR,
        [
            (
                "    optimizer.step()\n",
                "    optimizer.step()\n    return (ratio - 1 - ratio.log()).mean()\n",
            ),
            (
                "        for _ in range(EPOCHS):\n",
                "        kl = 0\n        for _ in range(EPOCHS):\n",
            ),
            (
                "                update(agent,",
                "                kl = kl if kl > 0.03 else update(agent,",
            ),
        ],
    ),
    "one-step-actor-critic": Small(
        "episodic_ppo",
        "a2c",
        dict(gamma=0.9, critic_lambda="unread"),
        [
            ("= 40, 3,", "= 1, 1,"),
            ("loss = F.smooth", "objective = ratio.log() * advantage\n        loss = F.smooth"),
        ],
    ),
    "noisy-layers": Small(
        "rainbow_dqn",
        "dqn",
        dict(gamma=0.95, double_q=True, dueling="mean"),
        [
            ("random.random() < EPSILON", "False"),
            ("nn.Linear(16, 3)", "Noisy(16, 3)"),
            ("class Dueling", NOISY + "class Dueling"),
        ],
    ),
    "images-in-a-dict-and-several-choices": SB3(
        "PPO",
        "Camera-v0",
        dict(
            envs=8,
            n_steps=32,
            n_epochs=4,
            ent_coef=0.01,
            policy_kwargs=dict(features_extractor_kwargs=dict(cnn_output_dim=16)),
        ),
        dict(gamma=0.99, gae_lambda=0.95, clip=0.2, entropy_coef=0.01),
    ),
    "normalized-envs-in-processes": SB3(
        "PPO",
        "Pendulum-v1",
        dict(envs=2, processes=True, normalize=True, n_steps=256, n_epochs=4, clip_range_vf=0.3),
        dict(
            gamma=0.99, clip=0.2, reward_transform="running", value_clip=0.3, value_clipping="plain"
        ),
    ),
    "images-while-playing-at-random": SB3(
        "DQN",
        "Screen-v0",
        dict(target_update_interval=200, batch_size=64, buffer_size=5000),
        dict(gamma=0.99, n_step=1, target_period=200),
    ),
    "masks-of-several-choices": SB3("MaskablePPO", "Panel-v0", SB3_GIVEN, SB3_READ),
    "atari-wrappers": SB3(
        "PPO",
        "BreakoutNoFrameskip-v4",
        SB3_GIVEN
        | dict(
            envs=4, n_steps=128, policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=16))
        ),
        SB3_READ | dict(reward_transform="sign"),
    ),
    "reference-gaussian-appo": Reference(
        "appo",
        dict(env="Pendulum-v1", target_kl=0.05, normalize_advantages=True),
        dict(gamma=0.99, clip=0.4, kl_term=True, advantage_normalization="minibatch"),
    ),
    "sb3-n-step": SB3(
        "DQN",
        "Acrobot-v1",
        dict(envs=2, n_steps=3, target_update_interval=200, batch_size=64, buffer_size=500)
        | dict(exploration_initial_eps=0.9),  # from 1, it falls too slowly to be seen
        dict(gamma=0.99, n_step=3, target_period=200),
    ),
    "reference-gaussian-kl-stop": Reference(
        "ppo",
        dict(env="Pendulum-v1", target_kl=0.05, normalize_observations=True),
        dict(gamma=0.99, gae_lambda=0.95, clip=0.2, entropy_coef=0.01),
    ),
    "reference-dqn-rescaled": Reference(
        "dqn",
        dict(value_rescaling=True, loss="squared", target_tau=0.1, target_every_steps=64),
        dict(gamma=0.99, n_step=3, value_rescaling=True, loss="squared", target_tau=0.1),
    ),
}
