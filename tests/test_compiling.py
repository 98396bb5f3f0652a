"""`compile=True` gives the eager result, and says when it cannot be used."""

import shutil
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch._inductor.config
from gymnasium.spaces import Box

import minirl
from minirl.core.learners import Learners
from minirl.errors import MinirlWarning, SettingsError
from minirl.store.runfiles import read_metrics
from tests.helpers import NormedEncoder, Wander, edited_ppo, same_weights, small, train, weights

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32" and not shutil.which("cl"), reason="no compiler"),
    pytest.mark.xdist_group("compiling"),
    pytest.mark.filterwarnings("error:the update is not compiled"),
]

FALLING = minirl.Linear(0.3, 0.01)
# Schedules, a limit on the gradient that binds, and whatever else changes from update to update.
SETTINGS = {
    "ppo": {"clip": FALLING, "entropy_coef": FALLING, "value_clip": 0.1, "max_grad_norm": 0.05},
    "appo": {"entropy_coef": FALLING, "target_kl": 1e-5, "normalize_advantages": True},
    "dqn": {"value_rescaling": True, "normalize_observations": True, "max_grad_norm": None},
}


@pytest.fixture
def graphs(monkeypatch):
    """Traces as ever, but runs the graph without making C++ of it, which takes half a minute."""
    made, real = [], torch.compile

    def compile(function, options, **others):
        def backend(graph, inputs):
            made.append(graph)
            return like_a_cuda_graph(graph) if options["triton.cudagraphs"] else graph

        return real(function, backend=backend, **others)

    monkeypatch.setattr(torch, "compile", compile)
    return made


def like_a_cuda_graph(graph):
    """Its outputs are always the same tensors, and it can write only to inputs that stay put."""
    outputs = []

    def replay(*inputs):
        before = [x.clone() for x in inputs]
        results = graph(*inputs)
        for x, old in zip(inputs, before, strict=True):
            stays = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
            assert stays or torch.equal(x, old)
        outputs[:] = map(torch.Tensor.copy_, outputs, results) if outputs else results
        return outputs

    graph.replays = outputs
    return replay


@pytest.fixture
def replaying(monkeypatch):
    monkeypatch.setattr("minirl.core.compiling.REPLAYING_DEVICES", {"cpu"})


def assert_same_as_eager(algorithm, env, folder, **options):
    """Adam hides a gradient's scale from the weights, so the logged numbers are compared too."""
    results = []
    for compile in (False, True):
        config = small(algorithm, compile=compile, **SETTINGS[algorithm])
        out = folder / str(compile)
        policy = train(config, env, 200, out=out, **options)
        line = {k: x for k, x in read_metrics(out)[-1].items() if "second" not in k}
        results.append((weights(policy).float(), {k: torch.tensor(x) for k, x in line.items()}))
    assert results[0][1]["updates"] > 4
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.nightly
def test_the_real_compiler_gives_the_eager_result(tmp_path):
    assert_same_as_eager("ppo", partial(Wander, masked=True), tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ppo", partial(Wander, action_space=Box(-1, 1, (2,)))),
        ("appo", partial(Wander, masked=True)),
        ("dqn", partial(Wander, True, True)),
    ],
)
def test_one_graph_serves_a_whole_run(algorithm, env, graphs, replaying, tmp_path):
    assert_same_as_eager(algorithm, env, tmp_path)
    assert len(graphs) == 1
    assert graphs[0].replays


@pytest.mark.filterwarnings("ignore:the encoder's outputs differ")
def test_an_encoder_with_batch_norm_learns_the_same(graphs, tmp_path):
    assert_same_as_eager("dqn", Wander, tmp_path, encoder=NormedEncoder)
    assert graphs


@pytest.mark.filterwarnings("ignore:this resume changes")
def test_a_run_may_be_resumed_with_or_without_it(graphs, tmp_path):
    results = []
    for order in (False, False), (True, False), (False, True):
        for steps, compile in zip((100, 200), order, strict=True):
            options = {"out": tmp_path / str(order), "resume": steps == 200}
            policy = train(small("ppo", compile=compile), Wander, steps, **options)
        results.append(weights(policy))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-5)


def test_in_a_group_the_graph_ends_at_the_gradient(graphs, replaying, tmp_path):
    """A stand-in for the other learners changes every sum, so skipping them would show."""

    def reduce(_, tensor, operation):
        return 2 * tensor + 1 if tensor.dtype == torch.float32 else tensor

    with (
        mock.patch.object(Learners, "joined", True),
        mock.patch.object(Learners, "_reduce", reduce),
        mock.patch("minirl.core.learners.dist"),
    ):
        assert_same_as_eager("ppo", partial(Wander, True, True), tmp_path)
    assert len(graphs) == 1


class Branching(torch.nn.Module):
    def forward(self, obs):
        return obs if obs.isfinite().all() else obs.nan_to_num()


@pytest.mark.parametrize(
    ("settings", "encoder", "reason"),
    [({"recurrent": True}, None, "a memory"), ({}, Branching, "could not make it one graph")],
)
def test_what_is_not_one_graph_stays_eager_and_says_so(settings, encoder, reason, graphs):
    with pytest.warns(MinirlWarning, match=f"not compiled.*{reason}"):
        policy = train(small("ppo", compile=True, **settings), Wander, encoder=encoder)
    assert same_weights(policy, train(small("ppo", **settings), Wander, encoder=encoder))


def test_adam_goes_on_counting_when_the_graph_is_given_up(graphs):
    def give_up(run):
        if run.iteration == 2:
            run.optimizer.graph = mock.Mock(side_effect=torch._dynamo.exc.TorchDynamoException("x"))

    with pytest.warns(MinirlWarning, match="not compiled"):
        policy = train(small("ppo", compile=True), Wander, callback=give_up)
    expected = weights(train(small("ppo"), Wander))
    torch.testing.assert_close(weights(policy), expected, rtol=1e-4, atol=1e-5)


def test_a_missing_compiler_is_named():
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(SettingsError, match=r"needs a C\+\+ compiler.*CXX"),
    ):
        train(small("ppo", compile=True), Wander)


def test_a_file_that_gives_no_loss_function_is_refused(tmp_path):
    minimize = "means, _ = self.optimizer.minimize(loss, arguments,"
    copy = edited_ppo(tmp_path, minimize, "means = self.optimizer.step(loss(*arguments),")
    with pytest.raises(SettingsError, match=r"call optimizer\.minimize"):
        train(copy(**small("ppo", compile=True).to_dict()), Wander)
