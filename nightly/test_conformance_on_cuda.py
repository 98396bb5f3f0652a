"""The conformance suite on the reference, with the learners on GPUs."""

import pytest

from nightly.checking import check_on

ONE_GPU, TWO_GPUS = pytest.mark.profile("gpu", gpus=1), pytest.mark.profile("multi-gpu", gpus=2)


@pytest.mark.parametrize(
    ("name", "selection", "sample"),
    [
        pytest.param("all", [], "test_reward[ppo]", marks=ONE_GPU, id="all"),
        pytest.param(
            "learners",
            ["-k", "2learners"],
            "test_learners_agree[ppo-2learners]",
            marks=TWO_GPUS,
            id="learners",
        ),
    ],
)
def test_conformance_on_cuda(name, selection, sample, out, smoke, note):
    options = ["-k", sample] if smoke else selection
    check_on("cpu" if smoke else "cuda", options, out / f"conformance-{name}", note)
