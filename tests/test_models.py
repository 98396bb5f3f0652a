"""A user's whole model: its contract, its dry run, and getting back what was trained."""

import copy
import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

import minirl
from minirl.cli import main
from minirl.core.batch import Inputs
from minirl.errors import CheckpointError, SettingsError
from minirl.store.runfiles import read_metrics, read_settings
from minirl.training import find_config_class
from tests.helpers import ALGORITHMS, MINIRL, Wander, same_weights, small, train
from tests.models import Leaky, Plain, Stacked
from tests.suite.running import minirl_check, python

pytestmark = pytest.mark.filterwarnings("error::minirl.MinirlWarning")
SPACES = Wander().observation_space, Wander().action_space
MODELS = Path(__file__).with_name("models.py")


def config_for(algorithm, recurrent=False, **settings):
    config = small(algorithm, recurrent=recurrent, **settings)
    return dataclasses.replace(config, hidden_sizes=None, recurrent_size=64)


@pytest.mark.parametrize("kind", [Plain, Stacked, Leaky])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_trains_with_masks_resumes_and_loads(algorithm, kind, tmp_path):
    mine, env = kind(*SPACES, q_values=algorithm == "dqn"), partial(Wander, masked=True)
    before, config = copy.deepcopy(mine), config_for(algorithm, recurrent=kind is not Plain)
    train(config, env, model=mine, out=tmp_path)
    policy = minirl.resume(tmp_path, env=env, model=mine, steps=300, progress=False)
    assert same_weights(mine, before)
    for old, new in zip(mine.parameters(), policy.model.parameters(), strict=True):
        assert not torch.equal(old, new)
    assert len(list(policy.network.parameters())) == len(list(mine.parameters()))
    assert same_weights(minirl.load(tmp_path, model=mine), policy)
    with pytest.raises(CheckpointError, match=r"load\(path, model=MyModel\), or --model"):
        minirl.load(tmp_path, encoder=mine)


@pytest.mark.parametrize("kind", [Stacked, Leaky])
def test_a_batch_gives_what_the_model_gives_on_each_episode_alone(kind):
    policy = train(config_for("ppo", recurrent=True), Wander, steps=1, model=kind)
    model, generator = policy.model, torch.Generator().manual_seed(0)
    obs, first = (
        torch.randn(9, 4, 3, generator=generator),
        torch.rand(9, 4, generator=generator) < 0.3,
    )
    state = policy.initial_state().expand(4, -1)
    values = policy.network(Inputs({"obs": obs}, None, first), state)[1]

    columns = []
    for column in range(4):
        episodes = obs[:, column, None].tensor_split(first[:, column].nonzero().flatten())
        alone = [model(one, model.initial_state(1))[1] for one in episodes if len(one)]
        columns.append(torch.cat(alone).flatten())
    expected = torch.stack(columns, 1)
    torch.testing.assert_close(values, expected)
    parameters = [p for name, p in model.named_parameters() if "actions" not in name]
    gradients = (torch.autograd.grad(x.sum(), parameters) for x in (values, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("actions", [Discrete(4), MultiDiscrete([2, 3]), Box(-1, 1, (2,))], ids=str)
@pytest.mark.parametrize("kind", [Plain, Leaky])
def test_the_first_ratio_is_one(kind, actions, tmp_path):
    config = config_for("ppo", recurrent=kind is Leaky, lr=0)
    train(config, partial(Wander, action_space=actions), model=kind, out=tmp_path)
    assert read_metrics(tmp_path)[-1]["kl"] == pytest.approx(0, abs=1e-6)


def test_actors_and_two_learners_take_it_and_agree(tmp_path):
    def compare(run):
        for network in (run.network, run.kept["target"]):
            assert same_weights(*run.learners.gather(network))

    config = config_for("appo", recurrent=True, actors=1)
    train(config, Wander, model=f"{MODELS}:Stacked", learners=2, callback=compare)


def test_a_factory_gets_the_spaces_as_the_model_will_see_them():
    given = []

    def spy(observation_space, action_space):
        given.append((observation_space, action_space))
        return Plain(observation_space, action_space)

    train(config_for("ppo"), partial(Wander, masked=True, pixels=True), steps=1, model=spy)
    assert given[-1] == (Box(0, 255, (3, 6, 7), np.uint8), Discrete(4))


def test_settings_that_follow_from_the_model_are_said_and_recorded(tmp_path, capsys):
    train(config_for("dqn"), Wander, model=partial(Stacked, q_values=True), out=tmp_path)
    said = capsys.readouterr().err
    assert "so recurrent is set" in said
    assert "dueling is switched off" in said
    saved = read_settings(tmp_path / "settings.toml")
    assert (saved["recurrent"], saved["dueling"]) == (True, False)


def changed(kind, forward):
    return type("Changed", (kind,), {"forward": lambda self, *x: forward(kind.forward, self, *x)})


def across_the_batch(forward, self, obs):
    return forward(self, obs - obs.mean(0))


def ignoring_the_state(forward, self, obs, state):
    return forward(self, obs, self.initial_state(obs.shape[1]))


def looking_ahead(forward, self, obs, state):
    return forward(self, obs + obs[-1], state)


def with_softmax(forward, self, obs):
    logits, value = forward(self, obs)
    return logits.softmax(-1), value


def squeezing(forward, self, obs):
    return [output.squeeze() for output in forward(self, obs)]


def losing_the_cell(forward, self, obs, state):
    *outputs, (hidden, _) = forward(self, obs, state)
    return *outputs, hidden


def detaching(forward, self, obs, state):
    *outputs, state = forward(self, obs, state)
    return *outputs, tuple(part.detach() for part in state)


def noisy(forward, self, obs):
    return forward(self, obs + torch.randn_like(obs))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (changed(Plain, across_the_batch), "rows of a batch influence one another in the model"),
        (changed(Stacked, ignoring_the_state), "a step at a time than for a whole sequence"),
        (changed(Leaky, looking_ahead), "a step at a time than for a whole sequence"),
        (changed(Plain, with_softmax), "remove its softmax"),
        (changed(Plain, squeezing), r"must return logits \[1, 4\], value \[1\].* \[4\], \[\]"),
        (changed(Stacked, losing_the_cell), r"next state \(\[2, 7, 32\], \[2, 7, 32\]\)"),
        (partial(Plain, q_values=True), r"logits \[7, 4\], value \[7\].*returned \[7, 4\]\."),
        (Plain(Box(0, 1, (5,)), Discrete(4)), r"in_features=5.*input \[7, 3\]"),
        (type("M", (Leaky,), {"initial_state": lambda _, n: torch.zeros(6)}), "axis of length n"),
        (type("M", (Leaky,), {"initial_state": lambda _, n: None}), "must return float32 tensors"),
        (lambda size: None, r"called with \(observation_space, action_space\).*takes \(size\)"),
    ],
)
def test_the_dry_run_names_what_is_wrong(model, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train(config_for("ppo"), Wander, model=model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_rnn_in_an_encoder_is_refused():
    class Remembering(nn.GRU):
        def forward(self, obs):
            return super().forward(obs)[0]

    with pytest.raises(SettingsError, match="influence one another in the encoder"):
        train(small("ppo"), Wander, encoder=Remembering(3, 8))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (partial(Plain, extra=nn.Dropout), "through Dropout.*first probability ratio is not 1"),
        (partial(Plain, extra=nn.LazyBatchNorm1d), "acting and learning.*through BatchNorm1d"),
        (changed(Plain, noisy), "answers the same input in two ways"),
        (changed(Stacked, detaching), "no gradient passes through the model's state"),
    ],
)
def test_the_dry_run_warns_of_what_may_be_meant(model, message):
    with pytest.warns(minirl.MinirlWarning, match=message):
        train(config_for("ppo"), Wander, steps=1, model=model)


def test_layers_in_eval_mode_stay_in_it(tmp_path):
    model = partial(Plain, extra=lambda: nn.Sequential(nn.Dropout(), nn.BatchNorm1d(32)).eval())
    policy = train(config_for("ppo", lr=0), Wander, model=model, out=tmp_path)
    assert read_metrics(tmp_path)[-1]["kl"] == pytest.approx(0, abs=1e-6)
    assert not policy.model.body[2][1].running_mean.any()


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"hidden_sizes": (8,)}, {}, "hidden_sizes shapes the built-in network"),
        ({"shared_torso": False}, {}, "shared_torso shapes the built-in network"),
        ({"recurrent": True}, {}, "the model has no memory"),
        ({}, {"encoder": nn.Flatten}, "encoder has no effect"),
    ],
)
def test_no_setting_is_ignored(settings, arguments, message):
    with pytest.raises(SettingsError, match=message):
        train(minirl.PPO(**settings), Wander, model=Plain, **arguments)


CONTRARY = """
class Contrary(ActorCritic):
    def _distribution(self, outputs, mask):
        return super()._distribution(-outputs, mask)


class Learner:"""


def test_a_copys_own_network_comes_back_or_load_says_what_to_pass(tmp_path, capsys):
    source, file = Path(minirl.ppo.__file__).read_text(), tmp_path / "mine.py"
    file.write_text(
        source.replace("class Learner:", CONTRARY).replace("d(ActorCritic", "d(Contrary")
    )
    config, out = find_config_class(str(file))(**small("ppo").to_dict()), tmp_path / "run"
    policy = train(config, "CartPole-v1", out=out)
    assert type(policy.network).__name__ == "Contrary"
    with pytest.warns(minirl.MinirlWarning, match="--network file.py:Contrary"):
        assert minirl.load(out).act(np.ones(4))[0] != policy.act(np.ones(4))[0]
    named = minirl.load(out, network=f"{file}:Contrary")
    assert named.act(np.ones(4))[0] == policy.act(np.ones(4))[0]
    assert main(["eval", str(out), "--network", f"{file}:Contrary"]) == 0
    with pytest.raises(SettingsError, match="a network class of its own, Contrary"):
        train(dataclasses.replace(config, hidden_sizes=None), "CartPole-v1", model=Plain)


def test_a_copy_of_dqn_is_warned_of_only_if_its_network_was_edited(tmp_path):
    def train_copy(name, learners=1):
        config = find_config_class(str(tmp_path / f"{name}.py"))(**small("dqn").to_dict())
        train(config, Wander, steps=1, out=tmp_path / name, learners=learners)
        return tmp_path / name

    source = Path(shutil.copy(minirl.dqn.__file__, tmp_path / "same.py")).read_text()
    minirl.load(train_copy("same", learners=2))
    (tmp_path / "edited.py").write_text(source.replace("value + advantages", "value - advantages"))
    with pytest.warns(minirl.MinirlWarning, match="network=QNetwork"):
        minirl.load(train_copy("edited"))


def test_the_suite_checks_it(tmp_path):
    cells = "test_truncation[ppo] or test_truncation[dqn] or test_recall[ppo-recurrent]"
    outcome = minirl_check(tmp_path, "--model", f"{MODELS}:Plain", "-k", cells, "-n1")
    assert outcome.code == 0, outcome.output
    assert "1 pass, 2 unsupported" in outcome.output

    (tmp_path / "blind.py").write_text(
        "from tests.models import Plain\n"
        "class Blind(Plain):\n"
        "    def forward(self, obs): return super().forward(0 * obs)\n"
    )
    outcome = minirl_check(tmp_path, "--model", "blind.py:Blind", "-k", "test_truncation[ppo]")
    assert outcome.code == 1
    assert "1 fail" in outcome.output, outcome.output
    outcome = minirl_check(tmp_path, "--model", "torch.nn:Identity", "-k", "test_gae_formula[ppo]")
    assert outcome.code != 0


@pytest.mark.parametrize(("kind", "verdict"), [("Stacked", "pass"), ("Leaky", "unread")])
def test_the_audit_reads_its_memory_or_says_that_it_cannot(kind, verdict, tmp_path):
    flags = "--env=CartPole-v1", "--steps=1e6", "--rollout-length=32", f"--model={MODELS}:{kind}"
    command = *MINIRL, "train", "ppo", *flags
    outcome = python(tmp_path, "-m", "minirl", "audit", "--json=a.json", "--", *command)
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    verdicts = {result["rule"]: result["verdict"] for result in results}
    assert verdicts["memory_history"] == verdict, outcome.output
    assert "fail" not in verdicts.values(), outcome.output
