"""The conformance suite on the reference, with the learners on GPUs."""

import subprocess
import sys

import pytest

ONE_GPU, TWO_GPUS = pytest.mark.profile("gpu", gpus=1), pytest.mark.profile("multi-gpu", gpus=2)


@pytest.mark.parametrize(
    ("name", "selection", "sample"),
    [
        pytest.param("all", [], "test_reward[ppo]", marks=ONE_GPU, id="all"),
        pytest.param(
            "learners",
            ["-k", "2learners"],
            "test_replicas_agree[ppo-2learners]",
            marks=TWO_GPUS,
            id="learners",
        ),
    ],
)
def test_conformance_on_cuda(name, selection, sample, out, smoke):
    options = ["--device=cpu", "-k", sample] if smoke else ["--device=cuda", *selection]
    options += [f"--{kind}={out}/conformance-{name}.{kind}" for kind in ("json", "html")]
    assert subprocess.call([sys.executable, "-m", "minirl", "check", *options]) == 0
