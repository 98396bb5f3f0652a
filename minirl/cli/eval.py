"""`minirl eval`: play a saved policy."""

import argparse
import json
from typing import Any

from minirl.api.evaluation import evaluate
from minirl.api.policy import load
from minirl.cli import flags
from minirl.core.config import MAX_EPISODE_STEPS
from minirl.errors import SettingsError
from minirl.runner.episodes import Evaluation
from minirl.store.kept import pick, settings_in, trained_env


def main(argv: list[str]) -> int:
    given = vars(_parser().parse_args(argv))
    path = pick(given["run"], given["checkpoint"])
    own = {name: given.get(name) for name in ("encoder", "model", "network")}
    policy = load(path, device=given["device"], **own)
    saved, (env, saved_kwargs) = settings_in(path), trained_env(path, given.get("env"))
    if env is None and "env" in saved:
        raise SettingsError(
            f"this run's env is code, which is never imported unasked: pass --env {saved['env']}"
        )
    if env is None:
        raise SettingsError(f"{path} holds a policy alone: say where to play it with --env")
    is_seen = given["render"] or given["video"]
    result = evaluate(
        policy,
        env,
        given.get("episodes", 1 if is_seen else 20),
        greedy=not given["sample"],
        env_kwargs=flags.env_kwargs(saved_kwargs, given.get("env_kwargs", [])),
        info_keys=given.get("info_keys", saved.get("info_keys", ())),
        **{name: given[name] for name in ("seed", "max_steps", "env_workers", "video", "render")},
    )
    print(json.dumps(_summary(result, given["json"])))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minirl eval",
        description="Play a saved policy, by default on the env it was trained on, and print JSON.",
        allow_abbrev=False,
    )
    add, unset = parser.add_argument, argparse.SUPPRESS
    flags.add_saved_policy_flags(parser)
    add("--episodes", default=unset, metavar="N", help="to play [20; with --video or --render, 1]")
    add("--seed", default=0, metavar="S", help="of the first episode [0]")
    add("--sample", action="store_true", help="sample actions, as in training")
    add("--max-steps", default=MAX_EPISODE_STEPS, metavar="N", help="of an episode [%(default)s]")
    add("--env-workers", default=0, metavar="N", help="processes to spread the envs over [0]")
    add("--info-keys", nargs="*", default=unset, metavar="KEY", help="to report [the run's]")
    add("--video", metavar="FILE", help="record the episodes, in an .mp4 file")
    add("--render", action="store_true", help="show them in a window")
    add("--device", default="cpu", help="cpu, cuda or auto [cpu]")
    add("--json", action="store_true", help="add each episode's numbers")
    return parser


def _summary(result: Evaluation, details: bool) -> dict[str, Any]:
    """Agents, info and cut episodes appear only where there are any."""
    summary = {name: getattr(result, name) for name in ("mean_return", "std_return", "mean_length")}
    summary["episodes"] = len(result.returns)
    others = {"cut_episodes": sum(result.cut), "mean_info": result.mean_info}
    others["mean_agent_returns"] = {str(name): x for name, x in result.mean_agent_returns.items()}
    if details:
        summary |= {"returns": result.returns, "lengths": result.lengths}
        others |= {"cut": any(result.cut) and result.cut, "info": result.info}
        others["agent_returns"] = {str(name): x for name, x in result.agent_returns.items()}
    return summary | {name: value for name, value in others.items() if value}
