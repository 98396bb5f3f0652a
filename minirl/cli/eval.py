"""`minirl eval`: play a saved policy."""

import argparse
import json
from pathlib import Path
from typing import Any

from minirl.cli import flags
from minirl.errors import SettingsError
from minirl.evaluation import evaluate
from minirl.policy import load
from minirl.store import checkpoint


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="minirl eval",
        description="Play a saved policy, by default on the env it was trained on, and print JSON.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, metavar="DIR", help="a run folder or a checkpoint file")
    parser.add_argument("--episodes", default=20, metavar="N", help="how many to play [20]")
    parser.add_argument("--seed", default=0, metavar="S", help="of the first episode [0]")
    parser.add_argument("--sample", action="store_true", help="draw actions, as in training")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or auto [cpu]")
    parser.add_argument("--json", action="store_true", help="add each episode's return and length")
    flags.add_env_flags(parser)
    given = vars(parser.parse_args(argv))

    policy = load(given["run"], encoder=given.get("encoder"), device=given["device"])
    env, saved_kwargs = _env(given)
    result = evaluate(
        policy,
        env,
        given["episodes"],
        seed=given["seed"],
        greedy=not given["sample"],
        env_kwargs=flags.env_kwargs(saved_kwargs, given.get("env_kwargs", [])),
    )
    summary = {name: getattr(result, name) for name in ("mean_return", "std_return", "mean_length")}
    details = {"returns": result.returns, "lengths": result.lengths} if given["json"] else {}
    print(json.dumps(summary | {"episodes": len(result.returns)} | details))
    return 0


def _env(given: dict[str, Any]) -> tuple[str, Any]:
    """The env to play, and the arguments that it was trained with if it is the same one."""
    path = checkpoint.locate(given["run"])
    with checkpoint.interpreting(path):
        saved = checkpoint.read(path).get("training", {}).get("settings", {})
        trained_on = str(saved.get("env", ""))
    if "env" not in given and not trained_on:
        raise SettingsError(f"{path} holds a policy alone: say where to play it with --env")
    if "env" not in given and flags.names_code(trained_on):
        raise SettingsError(
            f"this run's env is code, which is never imported unasked: pass --env {trained_on}"
        )
    env = given.get("env", trained_on)
    is_same = env.rpartition(":")[2] == trained_on.rpartition(":")[2]  # the file may have moved
    return env, saved.get("env_kwargs", {}) if is_same else {}
