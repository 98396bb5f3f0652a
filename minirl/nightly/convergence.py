"""One seed of a job: train it to its threshold, then play the saved policy on fresh seeds."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minirl.api.evaluation import evaluate
from minirl.api.policy import load
from minirl.api.training import find_config_class, train
from minirl.atari import is_atari
from minirl.errors import TrainingError, warn
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.provenance import code_fingerprint, digest, stamp
from minirl.runner.run import Run
from minirl.store.checkpoint import CHECKPOINT, write_text
from minirl.store.runfiles import read_metrics

OUTCOME = "outcome.json"
EVALUATION_SEED = 10**9
TRAIN_ARGUMENTS = ("env", "env_kwargs", "steps", "learners", "device")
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


@dataclass(frozen=True)
class Outcome:
    job: str
    seed: int
    definition: dict[str, Any]  # all of the job that the figures below depend on
    steps: int
    updates: int
    minutes: float  # of training
    hardware: str
    training_score: float | None  # the mean of recent episodes at the end, if there were enough
    score: float  # of the saved policy
    finished: bool = True  # or else it was paused, and will go on
    steps_to_threshold: int | None = None  # when recent episodes first reached it
    fingerprint: str | None = None  # of the code, the libraries' versions and the definition
    date: str | None = None  # on which it ended
    commit: str | None = None
    reused: bool = dataclasses.field(default=False, compare=False)  # an earlier call trained it

    def __str__(self) -> str:
        training = "too few episodes" if self.training_score is None else f"{self.training_score:g}"
        return (
            f"seed {self.seed}: {training} in training after {self.steps:,} steps, "
            f"and {self.score:g} from the saved policy"
        )

    def meets(self, job: NightlyJob) -> bool:
        trained = self.training_score is not None and self.training_score >= job.threshold
        return self.score >= job.threshold and (trained or not job.stop_early)


def run_seed(
    job: NightlyJob, seed: int, out: Path, pause: Callable[[Run], bool] | None = None
) -> Outcome:
    """Whatever an earlier call left under `out` is continued, or reused if it is complete, but
    only if it has the same fingerprint.

    Once `pause(run)` is true on any learner, the training is left for a later call.
    """
    folder, fingerprint = job.folder(out, seed), _fingerprint(job)
    _claim(folder, fingerprint)
    if (folder / OUTCOME).exists():
        outcome = Outcome(**json.loads((folder / OUTCOME).read_text(encoding="utf-8")))
        return dataclasses.replace(outcome, reused=True)

    config, options = _split(job.settings)
    resume, callback = (folder / CHECKPOINT).exists(), partial(_watch, job, pause)
    train(config, **options, seed=seed, out=folder, resume=resume, callback=callback)
    played = evaluate(
        load(folder, device=options["device"]),
        options["env"],
        job.episodes,
        seed=EVALUATION_SEED,
        greedy=job.greedy,
        env_kwargs=options.get("env_kwargs"),
    )
    *_, last = lines = read_metrics(folder)
    above = (int(x["steps"]) for x in lines if x.get("recent_return", -math.inf) >= job.threshold)
    outcome = Outcome(
        job.name,
        seed,
        _definition(job),
        int(last["steps"]),
        int(last["updates"]),
        last["seconds"] / 60,
        training_score=last.get("recent_return"),
        score=played.mean_return,
        finished=not last.get("paused"),
        steps_to_threshold=next(above, None),
        fingerprint=fingerprint,
        **stamp(job.gpus),
    )
    if outcome.finished:
        text = json.dumps(dataclasses.asdict(outcome), indent=1)
        write_text(folder / OUTCOME, text)
    return outcome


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
    return dataclasses.replace(
        job, profile="cpu", settings=settings, seeds=[0], episodes=1, smoke=True
    )


def _fingerprint(job: NightlyJob) -> str:
    algorithm = Path(job.settings["algorithm"])
    own_code = algorithm.read_bytes().hex() if algorithm.suffix == ".py" else None
    return digest([code_fingerprint(), _definition(job), own_code])


def _claim(folder: Path, fingerprint: str) -> None:
    """Whatever other code or other settings have left there is moved aside."""
    label = folder.with_suffix(".fingerprint")
    if label.exists() and label.read_text(encoding="utf-8") == fingerprint:
        return
    if folder.exists():
        names = (folder.with_name(f"{folder.name}-superseded-{n}") for n in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        warn(f"{folder} came from other code or settings, so it starts anew. It is now {aside}")
    write_text(label, fingerprint)


def _definition(job: NightlyJob) -> dict[str, Any]:
    stopping = "threshold", "stop_early", "margin", "milestone", "recent_episodes"
    return {name: getattr(job, name) for name in ("settings", *stopping, "episodes", "greedy")}


def _split(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """-> the config, and the other arguments of `train`."""
    fields = dict(settings)
    fields.setdefault("device", "cpu")
    kind = find_config_class(fields.pop("algorithm"))
    options = {name: fields.pop(name) for name in list(fields) if name in TRAIN_ARGUMENTS}
    return kind(**fields), options


def _watch(job: NightlyJob, pause: Callable[[Run], bool] | None, run: Run) -> None:
    """Runs on every learner. They all see the same recent episodes, and so stop together."""
    returns = [episode[0] for episode in run.metrics.recent][-job.recent_episodes :]
    reached = False
    if len(returns) == job.recent_episodes:
        run.metrics.latest["recent_return"] = mean = float(np.mean(returns))
        reached = job.stop_early and mean >= job.threshold + job.margin
    steps, least = job.milestone or (math.inf, 0)
    hopeless = run.steps >= steps and bool(returns) and np.mean(returns) < least
    if reached or hopeless or run.steps >= job.settings["steps"]:
        run.stop()
        _compare_replicas(run)
    elif pause and run.learners.count(pause(run)):
        run.metrics.latest["paused"] = 1
        run.stop()


def _compare_replicas(run: Run) -> None:
    for name, network in {"online": run.network, "target": run.kept.get("target")}.items():
        tensors = network.state_dict().values() if network is not None else []
        weights = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
        if len(set(run.learners.gather(weights.digest()))) > 1:
            raise TrainingError(f"the learners' {name} networks differ at step {run.steps:,}")
