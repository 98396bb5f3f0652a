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
from minirl.api.training import find_config_class
from minirl.cli import main
from minirl.core.batch import Inputs
from minirl.errors import CheckpointError, SettingsError
from minirl.store.runfiles import read_metrics, read_settings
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


@pytest.mark.nightly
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
        (changed(Plain, noisy), "answers the same input in two ways"),
        (changed(Stacked, detaching), "no gradient passes through the model's state"),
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


def dropping(forward, self, obs):
    return forward(self, nn.functional.dropout(obs, training=self.training))


class DroppingLSTM(Stacked):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lstm.dropout = 0.5
        self.lstm.register_forward_pre_hook(self.as_cudnn_demands)

    @staticmethod
    def as_cudnn_demands(lstm, _):
        assert lstm.training or not torch.is_grad_enabled()


UNSTEADY = {
    "dropout": partial(Plain, extra=nn.Dropout),
    "batch norm": partial(Plain, extra=partial(nn.BatchNorm1d, 32)),
    "untracked": partial(Plain, extra=partial(nn.BatchNorm1d, 32, track_running_stats=False)),
    "functional": changed(Plain, dropping),
    "lstm": DroppingLSTM,
}


@pytest.mark.parametrize("name", UNSTEADY)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_dropout_and_batch_norm_learn_from_the_outputs_that_acted(algorithm, name, tmp_path):
    mine = UNSTEADY[name](*SPACES, q_values=algorithm == "dqn")
    before = repr(mine)

    def compare(run):
        rows = run.collector.collect(3)
        batch, other = run.batch(rows), run.kept.get("target", run.network)
        learning = run.network(batch, batch.state[0])
        with torch.no_grad():
            acting = other(batch, batch.state[0])
        torch.testing.assert_close(learning[-1], acting[-1])  # values, or the last Q-values

    config = config_for(algorithm, recurrent=name == "lstm", lr=0)
    train(config, Wander, 100, model=mine, out=tmp_path, callback=compare)
    assert read_metrics(tmp_path)[-1].get("kl", 0) == pytest.approx(0, abs=1e-6)
    assert repr(mine) == before
    assert all(layer.training for layer in mine.modules())


def test_what_is_switched_off_is_said_and_stays_off(capsys):
    policy = train(config_for("ppo"), Wander, 1, model=UNSTEADY["dropout"])
    assert "Dropout will stay in eval mode" in capsys.readouterr().err
    policy.model.train()
    assert len({policy.inspect(np.ones(3))[0].value for _ in range(3)}) == 1


def test_a_model_that_takes_only_real_observations_is_checked_on_those():
    def picky(change):
        def forward(inner, self, obs):
            assert (obs.abs() <= 0.05).all()
            return change(inner, self, obs)

        return changed(Plain, forward)

    with pytest.raises(SettingsError, match="influence one another"):
        train(config_for("ppo"), "CartPole-v1", model=picky(across_the_batch))


def test_a_tensor_on_another_device_is_not_blamed_on_shapes():
    def elsewhere(forward, self, obs):
        return forward(self, obs * torch.ones(3, device="meta"))

    with pytest.raises(SettingsError, match=r"tried on the CPU first.*obs\.device"):
        train(config_for("ppo"), Wander, model=changed(Plain, elsewhere))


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
    with pytest.raises(CheckpointError, match=r"--network file\.py:Contrary"):
        minirl.load(out)
    refused = partial(pytest.raises, SettingsError, match="your own network class, Contrary")
    with refused():
        train(small("ppo"), "CartPole-v1", start_from=out)
    with refused(), pytest.warns(minirl.MinirlWarning, match="algorithm from"):
        train(small("ppo"), "CartPole-v1", 400, out=out, resume=True)
    named = minirl.load(out, network=f"{file}:Contrary")
    assert named.act(np.ones(4))[0] == policy.act(np.ones(4))[0]
    assert main(["eval", str(out), "--network", f"{file}:Contrary"]) == 0
    with pytest.raises(SettingsError, match="a network class of its own, Contrary"):
        train(dataclasses.replace(config, hidden_sizes=None), "CartPole-v1", model=Plain)


def test_a_copy_of_dqn_is_refused_only_if_its_network_was_edited(tmp_path):
    def train_copy(name, learners=1):
        config = find_config_class(str(tmp_path / f"{name}.py"))(**small("dqn").to_dict())
        train(config, Wander, steps=1, out=tmp_path / name, learners=learners)
        return tmp_path / name

    source = Path(shutil.copy(minirl.dqn.__file__, tmp_path / "same.py")).read_text()
    minirl.load(train_copy("same", learners=2))
    (tmp_path / "edited.py").write_text(source.replace("value + advantages", "value - advantages"))
    with pytest.raises(CheckpointError, match="network=QNetwork"):
        minirl.load(train_copy("edited"))


def test_a_first_release_run_of_a_copy_needs_its_class_named(tmp_path):
    content = torch.load(MODELS.parent / "fixtures/format1/ppo/checkpoint.pt")
    content["training"]["settings"]["algorithm"] = "mine.py"
    torch.save(content, path := tmp_path / "old.pt")
    with pytest.raises(CheckpointError, match=r"class is minirl\.core\.networks:ActorCritic"):
        minirl.load(path)
    minirl.load(path, network="minirl.core.networks:ActorCritic")


def test_the_suite_checks_it(tmp_path):
    cells = "test_time_limit[ppo] or test_time_limit[dqn] or test_recall[ppo-recurrent]"
    outcome = minirl_check(tmp_path, "--model", f"{MODELS}:Plain", "-k", cells, "-n1")
    assert outcome.code == 0, outcome.output
    assert "1 pass, 2 unsupported" in outcome.output


@pytest.mark.nightly
def test_the_suite_fails_a_bad_one(tmp_path):
    (tmp_path / "blind.py").write_text(
        "from tests.models import Plain\n"
        "class Blind(Plain):\n"
        "    def forward(self, obs): return super().forward(0 * obs)\n"
    )
    outcome = minirl_check(tmp_path, "--model", "blind.py:Blind", "-k", "test_time_limit[ppo]")
    assert outcome.code == 1
    assert "1 fail" in outcome.output, outcome.output
    outcome = minirl_check(tmp_path, "--model", "torch.nn:Identity", "-k", "test_gae_formula[ppo]")
    assert outcome.code != 0


@pytest.mark.nightly
@pytest.mark.parametrize(("kind", "verdict"), [("Stacked", "pass"), ("Leaky", "unread")])
def test_the_audit_reads_its_memory_or_says_that_it_cannot(kind, verdict, tmp_path):
    flags = "--env=CartPole-v1", "--steps=1e6", "--rollout-length=32", f"--model={MODELS}:{kind}"
    command = *MINIRL, "train", "ppo", *flags
    outcome = python(tmp_path, "-m", "minirl", "audit", "--json=a.json", "--", *command)
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    verdicts = {result["rule"]: result["verdict"] for result in results}
    assert verdicts["memory_history"] == verdict, outcome.output
    assert "fail" not in verdicts.values(), outcome.output
