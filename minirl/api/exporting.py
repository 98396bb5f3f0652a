"""`minirl.export`: a policy as a file that acts without minirl."""

import copy
import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from minirl.api.evaluation import evaluate
from minirl.api.policy import Policy, load
from minirl.errors import SettingsError
from minirl.exporting.check import Comparison, RandomEpisodes
from minirl.exporting.formats import FORMATS
from minirl.exporting.graph import Acting
from minirl.runner.source import EnvLike
from minirl.store.checkpoint import locate, write_atomically
from minirl.store.kept import trained_env
from minirl.store.runfiles import restore_kwargs
from minirl.system.paths import require_writable, user_path

BATCHES = 1, 3  # episodes that are played side by side
MAX_STEPS = 10_000


def export(
    policy: Policy | str | os.PathLike[str],
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """Write a policy, or a run's, to a `.pt2` or `.onnx` file. Returns a summary of that file.

    First the file plays whole episodes of `env` beside the policy, and nothing is written if they
    differ. `env` is by default the run's, if that has an id. Otherwise the episodes are random.
    """
    file = user_path(path)
    if file.suffix.lower() not in FORMATS:
        raise SettingsError(f"the exported file's name must end in .pt2 or .onnx, and is {file}")
    require_writable(file)
    if not isinstance(policy, Policy):
        policy = load(run := locate(policy))
        if env is None:
            env, saved = trained_env(run)
            env_kwargs = restore_kwargs(saved, env_kwargs or {})
    if env is None and env_kwargs:
        raise SettingsError("env_kwargs have no effect without env: give that too")

    acting = Acting(copy.deepcopy(policy.network).cpu().eval().requires_grad_(False))
    with warnings.catch_warnings(action="ignore"):  # the exporters warn of their own insides
        content, run_file = FORMATS[file.suffix.lower()](acting)
    played, lengths = partial(RandomEpisodes, policy.spec) if env is None else env, []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*episodes were cut")
        for count in BATCHES:
            both = Policy(Comparison(acting, run_file).network)
            result = evaluate(both, played, count, env_kwargs=env_kwargs, max_steps=MAX_STEPS)
            lengths += result.lengths
    write_atomically(file, lambda opened: opened.write(content))
    where = "of random observations, since no env was given" if env is None else "of its env"
    return (
        f"Wrote {file}. It agreed with the policy in {len(lengths)} episodes ({sum(lengths):,} "
        f"steps) {where}.\n{acting.describe()}"
    )
