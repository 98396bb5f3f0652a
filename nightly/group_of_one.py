"""Every collective through a real process group: `python -m nightly.group_of_one DEVICE`.

NCCL wants a GPU for each learner, so a group of one is all that a single card can run.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import minirl
from minirl.runner.devices import join_local

ALGORITHMS = [
    minirl.PPO(rollout_length=8, normalize_observations=True, target_kl=1.0),
    minirl.APPO(actors=0, rollout_length=8, minibatch_size=80, normalize_advantages=True),
    minirl.DQN(learning_starts=64, capacity=1_000),
]


def drive_each_collective(learners):
    """-> the calls that torch got. Alone, a sum and a maximum must change nothing."""
    numbers = torch.arange(6.0, device=learners.device)
    layer = torch.nn.Linear(2, 2, device=learners.device)
    weights = layer.weight.clone()
    with mock.patch("minirl.core.learners.dist", wraps=dist, ReduceOp=dist.ReduceOp) as calls:
        learners.sum(numbers[:2], numbers[2:].view(2, 2))
        assert numbers.tolist() == learners.max(numbers).tolist() == [0, 1, 2, 3, 4, 5]
        assert (learners.count(3), learners.largest(0.1), learners.all(False)) == (3, 0.1, False)
        assert (learners.gather("a"), learners.broadcast("b")) == (["a"], "b")
        learners.barrier()
        learners.broadcast_weights(layer)
    assert torch.equal(layer.weight, weights)
    return calls


def train_in(learners, config):
    """The group must learn what a learner without one does."""
    options = {"device": str(learners.device), "progress": False}
    alone = minirl.train(config, "CartPole-v1", 256, **options)
    with mock.patch("minirl.api.training.Learners", return_value=learners):
        joined = minirl.train(config, "CartPole-v1", 256, **options)
    torch.testing.assert_close(joined.network.state_dict(), alone.network.state_dict())


def main(device):
    with (
        tempfile.TemporaryDirectory() as folder,
        join_local(str(Path(folder, "store")), 0, 1, device, timeout=60) as learners,
    ):
        calls = drive_each_collective(learners)
        reduced = [call.args[0].device.type for call in calls.all_reduce.call_args_list]
        if device == "cpu":
            assert len(reduced) == 6
        else:  # the sum and the maximum; counts and objects go over gloo
            assert "nccl" in dist.get_backend(learners.group)
            assert reduced.count("cuda") == 2
        assert (calls.all_gather_object.call_count, calls.broadcast_object_list.call_count) == (
            1,
            2,
        )
        for config in ALGORITHMS:
            train_in(learners, config)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
