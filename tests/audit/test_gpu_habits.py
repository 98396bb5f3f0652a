"""What scripts do for a GPU's sake is read rightly or named, and never blamed. All on the CPU."""

import sys

import pytest

from nightly.audit.planted import FAULTS, assert_clean, audit, write_trainer
from nightly.audit.unread import SEED, not_passed

SCALER = FAULTS["clip-before-unscale"].edits
CLIP = "    nn.utils.clip_grad_norm_"
SEES = "import os; seen = os.environ['CUDA_VISIBLE_DEVICES']; print('it sees', repr(seen))"


def test_mixed_precision_is_read_in_float32(tmp_path):
    habits = [
        (CLIP, f"    scaler.unscale_(optimizer)\n{CLIP}"),
        ("GradScaler()", "GradScaler('cpu')"),
        ("    def act(", "    @torch.autocast('cpu', torch.bfloat16)\n    def act("),
        (SEED, f"{SEED}    torch.set_float32_matmul_precision('medium')\n"),
        (SEED, f"{SEED}    assert __import__('os').environ['NVIDIA_TF32_OVERRIDE'] == '0'\n"),
    ]
    write_trainer(tmp_path, "vector_ppo", SCALER + habits)
    report = audit(tmp_path)
    assert_clean(report, "ppo", entropy_coef=0.02, value_coef=0.5, max_grad_norm=0.5)
    assert "It was read in float32, without GradScaler or TF32 or autocast." in report["text"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("agent.value(reached)", "agent.value(reached).half().float()"), "torch.float16"),
        ((SEED, f"{SEED}    torch.cuda.CUDAGraph()\n"), "CUDA graphs"),
    ],
)
def test_what_cannot_be_read_is_named(edit, words, tmp_path):
    write_trainer(tmp_path, "vector_ppo", [edit])
    report = audit(tmp_path)
    assert not_passed(report) == {"algorithm": "unread"}
    assert words in report["results"][0]["diagnosis"]


@pytest.mark.parametrize(
    ("options", "ending", "seen"),
    [
        ([], "1 / 0", ("", "-1")),
        (["--gpu"], "1 / 0", ("3",)),
        ([], "assert seen == '3', 'No CUDA GPUs are available'", ("3",)),
    ],
    ids=["hidden", "asked for", "insisted on"],
)
def test_a_gpu_is_hidden_unless_it_is_needed(options, ending, seen, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    report = audit(tmp_path, options=options, command=[sys.executable, "-c", f"{SEES}; {ending}"])
    assert any(f"it sees {value!r}" in report["text"] for value in seen), report["text"]
