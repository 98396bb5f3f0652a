"""An exported file takes the env's own observations, and acts as the policy does."""

import re
import subprocess
import sys
import zipfile
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import minirl
from minirl.cli import main
from minirl.errors import ExportError, SettingsError
from minirl.exporting import graph
from tests.helpers import ALGORITHMS, Wander, nightly, small, train
from tests.models import Leaky, Plain, Stacked

pytestmark = pytest.mark.xdist_group("export")  # the exporters take seconds to import


class Busy(Wander):
    """Every kind of observation at once, and actions that do not start at zero."""

    def __init__(self):
        self.masked, self.action_space = False, Discrete(4, start=-1)
        self.observation_space = Dict(
            action_mask=MultiBinary(4),
            image=Box(0, 255, (6, 7, 3), np.uint8),
            joints=Tuple([Box(5, 9, (2, 2), np.float64), MultiBinary(2)]),
            kind=MultiDiscrete([2, 3], start=[4, -1]),
            room=Discrete(3, start=1),
            speed=Box(-1, 1, ()),
        )

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        mask = (self.np_random.permutation(4) < 2).astype(np.int8)
        return self.observation_space.sample() | {"action_mask": mask}


class Measuring(nn.Module):
    """`len` is a plain number, which a trace could take for a constant."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 2, 3)

    def forward(self, obs):
        return self.layer(obs / 255).view(len(obs), -1).tanh()


NARROW = Box(np.float32([[0.1, -50]]), np.float32([[0.3, 10]]))
MEMORY = dict(recurrent=True)
OWN = dict(hidden_sizes=None, recurrent_size=64)
# The env, the settings, and the user's own module
CASES = {
    "dict-masks-memory": (Busy, MEMORY | dict(normalize_observations=True), {}),
    "pixels": (partial(Wander, pixels=True), {}, {}),
    "box-gru": (partial(Wander, action_space=NARROW), MEMORY | dict(recurrent_cell="gru"), {}),
    "choices": (partial(Wander, action_space=MultiDiscrete([2, 3], start=[-1, 4])), {}, {}),
    "own-encoder": (partial(Wander, pixels=True), {}, dict(encoder=Measuring)),
    "own-model-box": (partial(Wander, action_space=Box(-1, 1, (2,))), OWN, dict(model=Plain)),
    "own-lstm": (partial(Wander, masked=True), MEMORY | OWN, dict(model=Stacked)),
    "own-cell": (Wander, MEMORY | OWN, dict(model=Leaky)),
}
IN_CI = "ppo dict-masks-memory .onnx", "dqn dict-masks-memory .pt2", "appo box-gru .onnx"
IN_CI += "ppo choices .pt2", "dqn own-encoder .pt2", "appo own-lstm .onnx", "ppo own-model-box .pt2"
MATRIX = [
    (pytest.param if f"{algorithm} {case} {suffix}" in IN_CI else nightly)(algorithm, case, suffix)
    for algorithm in ALGORITHMS
    for case in CASES
    for suffix in (".pt2", ".onnx")
    if algorithm != "dqn" or not ("box" in case or case == "choices")
]


def trained(algorithm, case):
    env, settings, own = CASES[case]
    if algorithm == "dqn" and "model" in own:
        own = dict(model=partial(own["model"], q_values=True))
    policy = train(small(algorithm, **settings), env, **own)
    torch.manual_seed(0)
    for parameter in policy.network.parameters():  # so that actions differ, and reach the bounds
        parameter.data += 0.3 * torch.randn_like(parameter)
    return policy, env


def opened(path):
    """-> a function from arrays to arrays, both by name."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        assert {one.shape[0] for one in session.get_inputs()} == {"batch"}
        names = [output.name for output in session.get_outputs()]
        return lambda given: dict(zip(names, session.run(None, given), strict=True))
    module = torch.export.load(path).module()

    def run(given):
        outputs = module({name: torch.tensor(given[name]) for name in sorted(given)})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def named(obs, name="obs"):
    if not isinstance(obs, dict | tuple):
        return {name: obs.astype(bool) if name == "mask" else obs}
    parts = obs.items() if isinstance(obs, dict) else enumerate(obs)
    inner = (named(x, "mask" if key == "action_mask" else f"{name}_{key}") for key, x in parts)
    return {name: array for part in inner for name, array in part.items()}


@pytest.mark.parametrize(("algorithm", "case", "suffix"), MATRIX)
def test_the_file_acts_as_the_policy_does(algorithm, case, suffix, tmp_path):
    policy, make_env = trained(algorithm, case)
    minirl.export(policy, path := tmp_path / f"policy{suffix}", make_env)
    run, envs, actions = opened(path), [make_env() for _ in range(5)], set()
    live = [policy.initial_state()] * len(envs)
    own = {"state": torch.stack(live).numpy()} if len(live[0]) else {}
    for step in range(12):
        seen = [env.reset(seed=10 * step + index)[0] for index, env in enumerate(envs)]
        given = {name: np.stack([named(obs)[name] for obs in seen]) for name in named(seen[0])}
        found, (reasons, _) = run(given | own), policy.inspect(seen[0], live[0])
        right, live = policy.act_batch(seen, live)
        np.testing.assert_allclose(found["action"], right, rtol=1e-4, atol=1e-4)
        assert all(map(policy.action_space.contains, found["action"]))
        legal = given["mask"][0] if "mask" in given else ...
        for name in found.keys() - {"action", "next_state"}:
            expected = getattr(reasons, name)[legal]
            np.testing.assert_allclose(found[name][0][legal], expected, rtol=1e-4, atol=1e-4)
        own = {"state": found["next_state"]} if own else {}
        actions |= set(map(str, right))
    assert len(actions) > 1


def test_the_command_writes_files_that_need_no_minirl_and_name_no_folder(tmp_path, capsys):
    policy = train(small("ppo", recurrent=True), "CartPole-v1", out=tmp_path / "run")
    for name in "policy.pt2", "policy.onnx":
        assert main(["export", str(tmp_path / "run"), str(tmp_path / name)]) == 0
        assert re.search(r"from step 2\d\d\..*steps\) of its env", capsys.readouterr().out, re.S)
    source = """
import sys, numpy as np
sys.modules.update(minirl=None, gymnasium=None)
import onnxruntime
given = dict(obs=np.float32([[0, 1, 0, -1]]), state=np.zeros((1, 32), np.float32))
print(onnxruntime.InferenceSession("policy.onnx").run(["probabilities"], given)[0][0, 0])
assert "torch" not in sys.modules
import torch
run = torch.export.load("policy.pt2").module()
print(run({name: torch.tensor(x) for name, x in given.items()})["probabilities"][0, 0].item())
"""
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True)
    right = policy.inspect(np.float32([0, 1, 0, -1]), policy.initial_state())[0].probabilities[0]
    assert list(map(float, printed.split())) == pytest.approx([right] * 2, abs=1e-6)
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        contents = [*map(archive.read, archive.namelist()), (tmp_path / "policy.onnx").read_bytes()]
    assert not any(b"networks.py" in content for content in contents)


def forgetting(forward):
    return lambda self, given: forward(self, given | {"state": 0 * given["state"]})


def unmasked(forward):
    return lambda self, given: forward(self, given | {"mask": given["mask"] | True})


def shifted(forward):
    return lambda self, given: (found := forward(self, given)) | {"action": found["action"] + 1}


@pytest.mark.parametrize("fault", [forgetting, unmasked, shifted])
def test_a_file_that_differs_is_not_written(fault, tmp_path, monkeypatch):
    policy = train(small("ppo", recurrent=True), partial(Wander, masked=True))
    (path := tmp_path / "policy.pt2").write_text("the last good one")
    monkeypatch.setattr(graph.Acting, "forward", fault(graph.Acting.forward))
    with pytest.raises(ExportError, match="differs from the live one"):
        minirl.export(policy, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last good one"]


def test_an_env_that_is_code_is_not_imported_unasked(tmp_path):
    train(small("dqn"), partial(Wander, masked=True), out=tmp_path)
    assert "of random observations" in minirl.export(tmp_path, tmp_path / "policy.pt2")


class Branching(nn.Module):
    def forward(self, obs):
        return obs if obs.isfinite().all() else obs.nan_to_num()


def test_what_cannot_be_exported_is_explained(tmp_path):
    policy = train(small("ppo"), Wander, encoder=Branching)
    with pytest.raises(ExportError, match="must not branch"):
        minirl.export(policy, tmp_path / "policy.pt2")
    with pytest.raises(SettingsError, match=r"must end in \.pt2 or \.onnx"):
        minirl.export(policy, tmp_path / "checkpoint.pt")
    with pytest.raises(SettingsError, match="no effect without env"):
        minirl.export(policy, tmp_path / "policy.pt2", env_kwargs={"masked": True})
    assert not list(tmp_path.iterdir())
