"""`minirl export`: a saved policy as a file that acts without minirl."""

import argparse

from minirl.api.exporting import export
from minirl.api.policy import load
from minirl.cli import flags
from minirl.errors import SettingsError
from minirl.store.checkpoint import read
from minirl.store.kept import pick, trained_env


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="minirl export",
        description="Write a saved policy as a file that acts with torch alone, or with "
        "onnxruntime alone. It is first checked against the policy, over whole episodes.",
        allow_abbrev=False,
    )
    flags.add_saved_policy_flags(parser)
    parser.add_argument("file", metavar="FILE", help="ending in .pt2 or .onnx")
    given = vars(parser.parse_args(argv))
    path = pick(given["run"], given["checkpoint"])
    own = {name: given.get(name) for name in ("encoder", "model", "network")}
    policy = load(path, device="cpu", **own)
    env, kwargs = trained_env(path, given.get("env"))
    if env is None and "env_kwargs" in given:
        raise SettingsError("--env-kwargs has no effect without --env: give that too")
    kwargs = flags.env_kwargs(kwargs, given.get("env_kwargs", []))
    if (steps := read(path).get("training", {}).get("steps")) is not None:
        print(f"{path} is from step {steps:,}" + ("." if steps else ", and so is untrained."))
    print(export(policy, given["file"], env, env_kwargs=kwargs))
    return 0
