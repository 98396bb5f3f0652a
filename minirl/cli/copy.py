"""`minirl copy`: write out one of the algorithms that stand alone."""

import argparse
from importlib.resources import files

from minirl.errors import SettingsError
from minirl.system.paths import user_path, writing


def main(argv: list[str]) -> int:
    description = "Write an algorithm as one script, which needs only torch, numpy and gymnasium."
    parser = argparse.ArgumentParser(prog="minirl copy", description=description)
    parser.add_argument("algorithm", choices=["ppo", "appo", "dqn"])
    parser.add_argument("to", nargs="?", default=".", help="a .py file, or a folder [this one]")
    given = parser.parse_args(argv)
    name, path = f"{given.algorithm}.py", user_path(given.to)
    path = path if path.suffix == ".py" else path / name
    if path.exists():
        raise SettingsError(f"{path} already exists: remove it, or name another file")
    with writing(path):
        path.write_bytes(files("minirl.standalone").joinpath(name).read_bytes())
    print(f"Wrote {path}. Run it with python, and see its --help for the settings.")
    return 0
