"""minirl in a real Jupyter kernel."""

import pytest
from jupyter_client import KernelManager

from nightly.kills import saved_steps
from tests.helpers import nightly

pytestmark = pytest.mark.xdist_group("notebook")
CELL = """
import minirl
config = minirl.PPO(num_envs=2, rollout_length=16, log_every_steps=1)
"""


@pytest.fixture(scope="module")
def kernel():
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(client, code, watch=lambda shown: None):
    """-> the kernel's reply, and all text by stream."""
    shown = {"stdout": "", "stderr": ""}

    def note(message):
        if message["msg_type"] == "stream":
            shown[message["content"]["name"]] += message["content"]["text"]
            watch(shown)

    return client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=120)[
        "content"
    ], shown


@pytest.mark.parametrize("learners", [1, nightly(2)])
def test_progress_is_one_line_that_is_redrawn(learners, kernel):
    slowly = "callback=lambda run: __import__('time').sleep(0.2)"
    call = f"minirl.train(config, 'CartPole-v1', 240, learners={learners}, {slowly})"
    reply, shown = run_cell(kernel[1], CELL + call)
    assert (reply["status"], shown["stderr"]) == ("ok", "")
    before, *drawings = shown["stdout"].split("\r")
    assert before.startswith("Training with")
    assert (before.count("\n"), shown["stdout"].count("\n")) == (1, 2)
    assert len(drawings) > 1
    assert drawings[-1].startswith("100%  [####################]")


@pytest.mark.parametrize("learners", [1, nightly(2)])
def test_the_stop_button_saves_and_the_kernel_lives_on(learners, kernel, tmp_path):
    (manager, client), pressed = kernel, []

    def press_stop(shown):
        if "steps" in shown["stdout"] and not pressed:
            pressed.append(manager.interrupt_kernel())

    options = f"learners={learners}, out={str(tmp_path)!r}"
    call = f"minirl.train(config, 'CartPole-v1', 10**9, {options})"
    reply, _ = run_cell(client, CELL + call, press_stop)
    assert reply["ename"] == "Interrupted"
    assert saved_steps(tmp_path) > 0
    assert run_cell(client, "print(config.num_envs)")[1]["stdout"] == "2\n"
