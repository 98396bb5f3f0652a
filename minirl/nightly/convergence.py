"""One seed of minirl's trainer: train it, then play the saved policy on fresh seeds."""

import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from scipy import stats

from minirl.api.evaluation import evaluate
from minirl.api.from_settings import INPUTS
from minirl.api.policy import Policy, load
from minirl.api.training import find_config_class, train
from minirl.atari import is_atari
from minirl.errors import MinirlError, SettingsError, TrainingError
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.outcomes import Outcome, claim, steps_to
from minirl.nightly.provenance import job_fingerprint, stamp
from minirl.nightly.scores import thinned
from minirl.runner.episodes import Evaluation
from minirl.runner.job import Options
from minirl.runner.run import Run
from minirl.store.checkpoint import CHECKPOINT
from minirl.store.runfiles import read_metrics

CHECK_SEED, EVALUATION_SEED = 5 * 10**8, 10**9  # no choice is made on the last one's episodes
MOST_ROUNDS = 4  # of a job's episodes, while a verdict is in doubt
RUN_OPTIONS = "steps", "learners", "device"
SMOKE_LIMITS = {
    "steps": 96,
    "learners": 2,
    "actors": 1,
    "num_envs": 2,
    "rollout_length": 8,
    "minibatch_size": 8,
    "sequence_length": 4,
    "burn_in": 2,
    "learning_starts": 32,
    "capacity": 1_000,
}


def problems(settings: dict[str, Any]) -> Iterator[str]:
    """Those that show without building the env."""
    if missing := [name for name in ("algorithm", "env", "steps") if name not in settings]:
        yield f"{' and '.join(missing)} must be given"
        return
    if own := [name for name in ("seed", "out", "resume", "overwrite") if name in settings]:
        yield f"{own[0]} is filled in for each seed: leave it out"
        return
    for name in "env", "eval_env", "encoder", "model":
        file = str(settings.get(name)).rpartition(":")[0]
        if file.endswith(".py") and not Path(file).is_file():
            yield f"{name} is in {file}, and there is no such file"
    try:
        _split(settings)
        env = str(settings["env"])
        if ":" not in env and not is_atari(env) and env not in gymnasium.registry:
            yield f"env {env!r} is not registered. Give your own as file.py:Class"
    except SettingsError as error:
        yield from error.problems


def run_seed(
    job: NightlyJob, seed: int, out: Path, pause: Callable[[Run], bool] | None = None
) -> Outcome:
    """In this process. What an earlier call left is continued or reused, if it is of this code.

    Once `pause(run)` is true on any learner, the training is left for a later call.
    """
    fingerprint = job_fingerprint(job, out)
    earlier = claim(job, job.folder(out, seed), fingerprint)
    return earlier or _train(job, seed, out, fingerprint, pause)


def _train(
    job: NightlyJob,
    seed: int,
    out: Path,
    fingerprint: str | None,
    pause: Callable[[Run], bool] | None = None,
) -> Outcome:
    folder, (config, options) = job.folder(out, seed), _split(job.settings)
    resume, callback = (folder / CHECKPOINT).exists(), _Watch(job, pause)
    trained = train(config, **options, seed=seed, out=folder, resume=resume, callback=callback)
    own = {name: options.get(name) for name in ("encoder", "model")}
    policy = load(folder, device=options["device"], network=type(trained.network), **own)
    returns = _final_returns(job, policy)
    *_, last = lines = read_metrics(folder)
    curve = [[x["steps"], x["recent_return"]] for x in lines if "recent_return" in x]
    if not last["updates"] or (job.baseline and not curve):
        raise TrainingError("it ended before an update, or before recent_episodes: raise its steps")
    outcome = Outcome(
        job=job.name,
        seed=seed,
        steps=int(last["steps"]),
        updates=int(last["updates"]),
        minutes=last["seconds"] / 60,
        training_score=last.get("recent_return"),
        score=float(np.mean(returns)),
        episodes=len(returns),
        uncertainty=uncertainty(returns) if len(returns) > 1 else None,
        curve=thinned(curve),
        finished=not last.get("paused"),
        steps_to_threshold=steps_to(job.threshold, curve),
        fingerprint=fingerprint,
        **stamp(job.gpus, job.home),
    )
    if outcome.finished:
        outcome.write(folder)
    return outcome


def _play(job: NightlyJob, policy: Policy, episodes: int, seed: int) -> Evaluation:
    env, kwargs = job.settings["env"], job.settings.get("env_kwargs")
    return evaluate(policy, env, episodes, seed=seed, greedy=job.greedy, env_kwargs=kwargs)


def uncertainty(returns: list[float]) -> float:
    """Half of Student's 95% interval of their mean."""
    count = len(returns)
    return float(stats.t.ppf(0.975, count - 1) * stats.sem(returns)) if count > 1 else math.inf


def _final_returns(job: NightlyJob, policy: Policy) -> list[float]:
    """A run that stopped early lies near its threshold, so it plays on while that is in doubt."""
    returns: list[float] = []
    for _ in range(MOST_ROUNDS if job.stop_early and not job.smoke else 1):
        returns += _play(job, policy, job.episodes, EVALUATION_SEED + len(returns)).returns
        if abs(np.mean(returns) - (job.threshold or 0)) >= uncertainty(returns):
            break
    return returns


def is_halfway(run: Run) -> bool:
    """True in one iteration only, so a run that is paused by it then goes on to its end."""
    return run.now.step < run.now.total / 2 <= run.steps


def as_smoke_test(job: NightlyJob) -> NightlyJob:
    """The job with one seed, on the CPU, and just large enough for a few updates."""
    config, options = _split(job.settings)  # the real settings must be valid too
    real = vars(config) | options
    smaller = {name: limit for name, limit in SMOKE_LIMITS.items() if (real.get(name) or 0) > limit}
    if not config.recurrent:
        smaller.pop("sequence_length", None)
    if is_atari(options["env"]):
        smaller["env_kwargs"] = options.get("env_kwargs", {}) | {"max_frames": 200}
    settings = job.settings | smaller | {"device": "cpu", "threads": 1}
    few: dict[str, Any] = dict(seeds=[0], misses_allowed=0, episodes=1, gpus=0)
    return dataclasses.replace(job, profile="cpu", settings=settings, smoke=True, **few)


def _split(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """-> the config, and the other arguments of `train`."""
    fields = dict(settings)
    fields.setdefault("device", "cpu")
    kind = find_config_class(str(fields.pop("algorithm")))
    checked = Options(**{name: fields.pop(name) for name in RUN_OPTIONS if name in fields})
    options = {name: getattr(checked, name) for name in RUN_OPTIONS}
    options |= {name: fields.pop(name) for name in INPUTS if name in fields}
    return kind(**fields), options


@dataclasses.dataclass
class _Watch:
    """Runs on every learner. They all see the same recent episodes, and so stop together."""

    job: NightlyJob
    pause: Callable[[Run], bool] | None
    next_check: float = 0  # in steps

    def __call__(self, run: Run) -> None:
        job, reached = self.job, False
        returns = [episode[0] for episode in run.metrics.recent][-job.recent_episodes :]
        if len(returns) == job.recent_episodes:
            run.metrics.latest["recent_return"] = mean = float(np.mean(returns))
            reached = job.stop_early and mean >= (job.threshold or 0) + job.margin
        steps, least = job.milestone or (math.inf, 0)
        hopeless = run.steps >= steps and bool(returns) and np.mean(returns) < least
        if hopeless or run.steps >= run.now.total or (reached and self._holds_its_score(run)):
            run.stop()
            _compare_replicas(run)
        elif self.pause and run.learners.count(self.pause(run)):
            run.metrics.latest["paused"] = 1
            run.stop()

    def _holds_its_score(self, run: Run) -> bool:
        """The recent episodes were played by many weights. This tries those that would be saved."""
        if run.steps < self.next_check:
            return False
        job, learners = self.job, run.learners
        share = math.ceil(max(2, job.episodes) / learners.size)
        seed = CHECK_SEED + run.steps % 10**8 + learners.rank * share
        own = _play(job, Policy(run.storage.network), share, seed)
        learners.barrier()
        returns = [score for scores in learners.gather(own.returns) for score in scores]
        # Training gets as many steps as this took, so that checks never take most of the time.
        self.next_check = run.steps + learners.count(sum(own.lengths))
        run.log(checked_return=np.mean(returns))
        return bool(np.mean(returns) - uncertainty(returns) >= (job.threshold or 0))


def _compare_replicas(run: Run) -> None:
    for name, network in {"online": run.network, "target": run.kept.get("target")}.items():
        tensors = network.state_dict().values() if network is not None else []
        weights = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
        if len(set(run.learners.gather(weights.digest()))) > 1:
            raise TrainingError(f"the learners' {name} networks differ at step {run.steps:,}")


if __name__ == "__main__":
    fields, seed, out, fingerprint = json.loads(sys.argv[1])
    try:
        _train(NightlyJob(**fields), seed, Path(out), fingerprint)
    except MinirlError as error:
        sys.exit(str(error))
