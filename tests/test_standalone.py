"""The scripts that stand alone compute what the package's algorithms do, and pass the audit."""

import ast
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import minirl
from minirl.cli import main
from minirl.standalone import appo, dqn, ppo
from nightly.audit.planted import assert_clean, audit
from nightly.audit.sources import MASKS, standalone, with_edits
from tests.helpers import (
    ALGORITHMS,
    LOOPBACK,
    Wander,
    experience,
    free_port,
    gradient,
    learner_for,
    nightly,
    no_torchrun,
    small,
)

SCRIPTS = {"ppo": ppo, "appo": appo, "dqn": dqn}
MASKED, BOX = partial(Wander, masked=True), Box(-1, 1, (2,))
README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def pair(name, recurrent, **shared):
    """The package's config and the script's, with each setting that both have."""
    own = dict(recurrent_size=16) if recurrent else {}
    config = small(name, recurrent=recurrent, hidden_sizes=(16, 16), **own, **shared)
    names = vars(SCRIPTS[name].Config()).keys() & vars(config).keys()
    names -= {"actors"} if recurrent else {"actors", "sequence_length", "burn_in"}
    settings = {k: x for k in names if isinstance(x := vars(config)[k], int | float)}
    return config, partial(SCRIPTS[name].Config, **settings, hidden_size=16, device="cpu")


def twins(ours, theirs):
    """Gives the script's network the package's weights. -> its parameters, in the same order."""

    def place(name):
        is_critic = "value" in name or "critic" in name
        return name == "log_std", is_critic, "head" in name

    ours, theirs = (sorted(n.named_parameters(), key=lambda p: place(p[0])) for n in (ours, theirs))
    for (_, own), (_, other) in zip(ours, theirs, strict=True):
        own.data += 0.2 * torch.randn_like(own)  # so that ratios leave the clip
        other.data.copy_(own)
    return [(own, other) for (_, own), (_, other) in zip(ours, theirs, strict=True)]


def as_rows(script, batch):
    mask = batch.first[..., None] if batch.mask is None else batch.mask
    others = (getattr(batch, name) for name in script.Rows._fields[2:])
    return script.Rows(*batch.obs.values(), mask, *others)


def assert_same_gradient(learner, data, pairs):
    gradient(learner, data)
    for own, other in pairs:
        assert own.grad.any()
        torch.testing.assert_close(other.grad, own.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("env", [MASKED, partial(Wander, action_space=BOX)], ids=["masks", "box"])
def test_ppo_has_the_packages_gradient(env, recurrent):
    sequences = dict(sequence_length=8) if recurrent else {}
    settings = dict(gamma=0.9, lam=0.8, entropy_coef=0.1, epochs=1, minibatch_size=96)
    config, make = pair("ppo", recurrent, normalize_rewards=False, **settings, **sequences)
    own = make(minibatches=1, reward_scale=1, max_grad_norm=torch.inf)
    with learner_for(config, env) as learner:
        learner.run.collect()  # so that the next rollout starts with a memory
        rows, network = experience(learner), ppo.ActorCritic(3, env().action_space, own)
        pairs = twins(learner.network, network)
        optimizer = torch.optim.SGD(network.parameters(), lr=0)
        ppo.update(network, optimizer, as_rows(ppo, learner.run.batch(rows)), own)
        assert_same_gradient(learner, rows, pairs)


@pytest.mark.parametrize("recurrent", [False, True])
def test_appo_has_the_packages_gradient(recurrent):
    settings = dict(gamma=0.9, lam=0.8, rho_max=1.2, target_ratio_max=1.3, entropy_coef=0.1)
    config, make = pair("appo", recurrent, normalize_rewards=False, **settings)
    own = make(reward_scale=1)
    with learner_for(config, MASKED) as learner:
        learner.run.collect()
        rows, networks = experience(learner), [appo.ActorCritic(Wander(), own) for _ in range(2)]
        pairs, _ = map(twins, (learner.network, learner.target), networks)
        appo.loss(*networks, as_rows(appo, learner.run.batch(rows)), own).backward()
        assert_same_gradient(learner, rows, pairs)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_has_the_packages_gradient(n_step, recurrent):
    config, make = pair("dqn", recurrent, gamma=0.9, n_step=n_step, beta=0.5)
    with learner_for(config, MASKED) as learner:
        sample, networks = experience(learner), [dqn.QNetwork(3, 4, make()) for _ in range(2)]
        pairs, _ = map(twins, (learner.network, learner.target), networks)
        window = as_rows(dqn, learner.run.batch(sample.rows))
        window = window._replace(state=torch.tensor(sample.state).expand(len(window.obs), -1, -1))
        weights = torch.tensor(sample.probabilities.min() / sample.probabilities).sqrt().float()
        dqn.loss(*networks, window, weights, make())[0].backward()
        assert_same_gradient(learner, sample, pairs)


def test_dqn_replays_only_whole_windows_and_by_their_priorities():
    sizes = dict(num_envs=2, capacity=40, minibatch_size=4000, burn_in=1, sequence_length=4)
    replay = dqn.Replay(dqn.Config(device="cpu", recurrent=True, n_step=1, alpha=0.5, **sizes))
    for time in range(51):  # the ring holds the last 20
        stamps = torch.tensor([time, 100 + time])
        replay.add(dqn.Rows(*[stamps] * 9)._replace(valid=stamps != 36))
    torch.manual_seed(0)
    places, window, _ = replay.sample()
    assert (window.obs.diff(dim=0) == 1).all()
    assert set(window.obs[0].tolist()) == {*range(32, 46, 2), *range(132, 146, 2)}
    errors = torch.where(window.obs[1:5] == 141, -20.0, 0) + 1e9 * ~window.valid[1:5]
    replay.prioritize(places, errors, window.valid[1:5])
    _, window, chances = replay.sample()
    assert set(window.obs[0].tolist()) >= {138, 140}
    weight = (0.9 * 20 + 0.1 * 5) ** 0.5
    assert chances.max() == pytest.approx(weight / (2 * weight + 12e-3))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_copy_needs_nothing_of_minirl_and_replaces_no_file(name, tmp_path, capsys):
    assert main(["copy", name, str(tmp_path)]) == 0
    nodes = list(ast.walk(ast.parse((path := tmp_path / f"{name}.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [one.name for node in nodes if isinstance(node, ast.Import) for one in node.names]
    roots = {module.partition(".")[0] for module in modules}
    assert roots - sys.stdlib_module_names == {"torch", "numpy", "gymnasium"}
    path.write_text("mine")
    assert main(["copy", name, str(path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert main(["train", SCRIPTS[name].__file__, "--env=CartPole-v1", "--steps=1"]) == 2
    assert "run it with python" in capsys.readouterr().err


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (Box(0, 1, (8, 8)), Discrete(2)),
        (Dict(x=BOX, action_mask=BOX), Discrete(2)),
        (BOX, Discrete(2, start=1)),
        (BOX, MultiDiscrete([2, 2])),
    ],
)
def test_odd_spaces_are_refused(name, observations, actions):
    env = Wander(action_space=actions)
    env.observation_space = observations
    with mock.patch("gymnasium.make", return_value=env), pytest.raises(SystemExit, match="needs"):
        SCRIPTS[name].train(SCRIPTS[name].Config(device="cpu"))


class Strict(gymnasium.Wrapper):
    """Its mask is in the info, but for that of a termination. An illegal action raises."""

    def __init__(self, *_):
        super().__init__(Wander(masked=True))
        self.observation_space = self.env.inner

    def reset(self, **options):
        obs, _ = self.env.reset(**options)
        return obs.pop("x"), obs

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs.pop("x"), reward, terminated, truncated, {} if terminated else obs


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_mask_in_the_info_is_obeyed(name, num_envs):
    short = dict(rollout_length=32) if name == "ppo" else dict(learning_starts=150)
    config = SCRIPTS[name].Config(device="cpu", steps=170, num_envs=num_envs, **short)
    with mock.patch("gymnasium.make", Strict):
        network = SCRIPTS[name].train(config)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


class Sloppy(Strict):
    """Its masks are lists, it keeps statistics of its own, and it may leave a mask out."""

    def __init__(self, *_, lacks=""):
        super().__init__()
        self.lacks = lacks

    def reset(self, **options):
        obs, info = super().reset(**options)
        return obs, {} if self.lacks == "reset" else {"action_mask": list(info["action_mask"])}

    def step(self, action):
        *outcome, info = super().step(action)
        info = {} if self.lacks == "step" else {key: list(x) for key, x in info.items()}
        return *outcome, info | {"episode": {}}


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("lacks", ["reset", "step", ""])
def test_a_mask_that_comes_and_goes_is_refused(name, lacks):
    with mock.patch("gymnasium.make", partial(Sloppy, lacks=lacks)):
        env = SCRIPTS[name].make_env("")
    _, info = env.reset(seed=0)
    with pytest.raises(SystemExit, match="A mask is needed") if lacks else nullcontext():
        info = env.step(env.unwrapped.mask.argmax())[-1]
    if not lacks:
        assert {key: x.tolist() for key, x in info.items()} == {"mask": list(env.unwrapped.mask)}


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "bad", [dict(max_grad_norm=0), dict(lr=-1), dict(gamma=2), dict(device="")]
)
def test_impossible_settings_are_refused(name, bad):
    with pytest.raises(SystemExit, match=next(iter(bad))):
        SCRIPTS[name].Config(**bad)


EVERY_FEATURE = {
    "ppo": (dict(rollout_length=48, epochs=8), dict(gae_lambda=0.95, clip=0.2, reward_scale=0.1)),
    "appo": (dict(actors=1, num_envs=16), dict(clip=0.4, target_period_updates=8)),
    "dqn": (dict(num_envs=16, target_every_updates=8, exploration_steps=8000), dict(burn_in=4)),
}


@no_torchrun
@pytest.mark.parametrize("name", ["ppo", nightly("appo"), nightly("dqn")])
def test_it_passes_the_audit_with_masks_a_memory_and_two_learners(name, tmp_path, monkeypatch):
    given, read = EVERY_FEATURE[name]
    source = standalone(name, env="Board-v0", recurrent=True, hidden_size=16, **given)
    (tmp_path / "train.py").write_text(with_edits(source, MASKS))
    for variable, value in LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} train.py"
    report = audit(
        tmp_path, command=[sys.executable, "-m", "torch.distributed.run", *launch.split()]
    )
    if name == "dqn":  # importance weights hide a row's share
        report["results"] = [r for r in report["results"] if r["rule"] != "row_weights"]
    assert_clean(report, name, gamma=0.99, learners=2, initial_state="stored", **read)
    assert {"legal_actions", "memory_history"} <= {r["rule"] for r in report["results"]}


def test_the_readmes_first_audit_names_the_line_that_it_breaks(tmp_path):
    old, new = re.search(r'title="break"\n-(.*)\n\+(.*)\n', README).groups()
    (tmp_path / "train.py").write_text(with_edits(standalone("ppo"), [(old, new)]))
    [cause] = audit(tmp_path)["causes"]
    assert cause["line"] == new.strip()
    assert f"FAIL {cause['rule']}: {cause['diagnosis']}" in README


@pytest.mark.nightly
@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_learns_cartpole(name, tmp_path):
    main(["copy", name, str(tmp_path)])
    log = subprocess.check_output([sys.executable, f"{name}.py"], cwd=tmp_path, text=True)
    assert float(log.split()[-1]) > 195  # of the last 100 episodes; random play earns 22


@pytest.mark.parametrize("name", ["ppo", nightly("appo"), nightly("dqn")])
def test_a_copy_of_the_packages_file_runs_as_a_script(name, tmp_path):
    source = Path(getattr(minirl, name).__file__).read_text()
    (tmp_path / "mine.py").write_text(source.replace("Fraction = 0.99", "Fraction = 0.75"))
    flags = ["--env=CartPole-v1", "--steps=1100", "--out=run"]
    subprocess.run([sys.executable, "mine.py", *flags], cwd=tmp_path, check=True)
    assert "gamma = 0.75" in (tmp_path / "run" / "settings.toml").read_text()
    assert minirl.load(tmp_path / "run").action_space == Discrete(2)
