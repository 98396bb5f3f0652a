"""A checkpoint holds no code. This matches what the user names again with what was trained."""

from pathlib import Path
from typing import Any

from minirl.core.encoders import Encoder
from minirl.core.networks import Architecture, Network
from minirl.errors import CheckpointError, SettingsError
from minirl.models.whole import Model
from minirl.store.checkpoint import interpreting
from minirl.store.runfiles import names_code
from minirl.system.usercode import fingerprint, import_object

NAME_THE_CLASS = "pass it, as load(path, network={0}) or --network file.py:{0}"
# `fingerprint` of the released QNetwork on Python 3.11 to 3.14. Today's acts as that one did, so
# a run of a copy of the released dqn.py opens without that copy.
EARLIER_Q_NETWORKS = "bb6942724fd2b0bf", "0677ce21e38c849e", "9eef125eb2dd0add", "63ed542d2617ebe2"


def choose_module(
    packed: dict[str, Any], encoder: Encoder | None, model: Model | None, path: Path
) -> Model | None:
    """The one of the two that the network was built around. The other must be missing."""
    with interpreting(path):
        shape = Architecture(**packed["architecture"])
    needed = "model" if shape.own_model else "encoder" if shape.own_encoder else ""
    given = {"encoder": encoder, "model": model}
    if needed and given[needed] is None:
        example = f"My{needed.capitalize()}"
        raise CheckpointError(
            f"{path} was trained with your own {needed}, and holds its weights but not its code. "
            f"Pass it again: load(path, {needed}={example}), or --{needed} file.py:{example}"
        )
    for name in given:
        if name != needed and given[name] is not None:
            had = f"your own {needed}" if needed else "the built-in encoder"
            raise CheckpointError(f"{path} was trained with {had}: leave out `{name}`")
    return given.get(needed)


def choose_class(named: type[Network] | str) -> type[Network]:
    kind = import_object(named) if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise SettingsError(f"network must be the class that the algorithm built, not {named!r}")
    return kind


def other_class(kind: type[Network], packed: dict[str, Any], path: Path) -> str | None:
    """The name of the user's class that was trained, if `kind` has other code."""
    with interpreting(path):
        trained = packed.get("own_class")
        alike = fingerprint(kind), *EARLIER_Q_NETWORKS
        return trained["name"] if trained and trained["fingerprint"] not in alike else None


def require_recorded_class(content: dict[str, Any], built_in: type[Network], path: Path) -> None:
    """The first release did not note the class, but only the algorithm's file."""
    with interpreting(path):
        algorithm = str(content.get("training", {}).get("settings", {}).get("algorithm"))
    if "own_class" not in content["policy"] and names_code(algorithm):
        raise CheckpointError(
            f"{path} does not say which network class {algorithm} built. If it has one of its own, "
            f"{NAME_THE_CLASS.format('Name')}. If not, that class is "
            f"{built_in.__module__}:{built_in.__name__}"
        )
