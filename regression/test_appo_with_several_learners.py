"""Symptom: APPO cannot be built on several GPUs, because each GPU's copy of the policy lacks its
target model. That user had also passed another algorithm's settings, and was not told.

This runs two learners on small frames. nightly/test_many_processes.py runs four at full size.
"""

import pytest
import torch

import minirl


def test_every_learner_has_its_target_and_they_agree(tmp_path):
    train_and_compare(learners=2, tmp_path=tmp_path, frame_size=42)


def train_and_compare(learners, tmp_path, frame_size=84):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    snapshots = str(tmp_path)

    def snapshot(run):
        networks = {"online": run.network.state_dict(), "target": run.kept["target"].state_dict()}
        torch.save(networks, f"{snapshots}/{run.learners.rank}-{run.optimizer.updates}.pt")

    config = minirl.APPO(
        actors=2,  # for each learner
        num_envs=5,
        rollout_length=50,
        minibatch_size=500,
        epochs=1,
        target_every_updates=2,
    )
    options = dict(learners=learners, callback=snapshot, env_kwargs={"frame_size": frame_size})
    minirl.train(config, "PongNoFrameskip-v4", 1_000 * learners, **options)

    for update, refreshed in [(1, False), (2, True)]:
        first, *others = (torch.load(tmp_path / f"{k}-{update}.pt", "cpu") for k in range(learners))
        for other in others:
            torch.testing.assert_close(first, other, rtol=0, atol=0)
        online, target = first["online"], first["target"]
        assert all(torch.equal(online[name], target[name]) for name in online) == refreshed


@pytest.mark.parametrize(
    ("given", "nearest"),
    [
        ("target_every_steps", "target_every_updates"),  # DQN's
        ("num_sgd_iter", "epochs"),  # another library's PPO
        ("rolout_length", "rollout_length"),
    ],
)
def test_a_foreign_or_misspelt_setting_is_an_error_that_suggests_the_nearest(given, nearest):
    with pytest.raises(minirl.MinirlError, match=f"no setting '{given}'.*nearest is '{nearest}'"):
        minirl.APPO(**{given: 4})
