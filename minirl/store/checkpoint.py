"""The checkpoint file: plain data and tensors, written whole or not at all.

docs/training.md describes the format.
"""

import dataclasses
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from minirl.core.networks import Architecture, Network
from minirl.core.spaces import Spec
from minirl.errors import CheckpointError
from minirl.models.whole import Model, build_network
from minirl.system.paths import user_path
from minirl.system.usercode import fingerprint
from minirl.version import VERSION

FORMAT = 2
CHECKPOINT = "checkpoint.pt"
PARTIAL = ".partial"  # ends the name of a file while it is written


def locate(path: str | os.PathLike[str]) -> Path:
    """The checkpoint that a user means by a file or a folder."""
    path = user_path(path)
    is_file = path.is_file() or (path.suffix == ".pt" and not path.is_dir())
    return path if is_file else path / CHECKPOINT


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """The old file stays until the new one is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        with suppress(OSError):
            partial.unlink()
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"cannot write {path}: {cause}. Whatever was saved there before is unchanged"
        ) from None


def _replace(new: Path, old: Path) -> None:
    for _ in range(100):  # Windows refuses while a reader or a virus scanner has the old file open
        with suppress(PermissionError):
            return os.replace(new, old)
        time.sleep(0.1)
    return os.replace(new, old)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def write(path: Path, content: Mapping[str, Any]) -> None:
    header = {"minirl": VERSION, "format": FORMAT}
    write_atomically(path, lambda file: torch.save(header | on_cpu(content), file))


def read(path: Path, mmap: bool = False) -> dict[str, Any]:
    """A file that `write` made. Nothing that the file names is imported or run."""
    if not path.is_file():
        raise CheckpointError(f"there is no checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch does not look at the checksums
                raise zipfile.BadZipFile
    except Exception:
        raise CheckpointError(f"{path} is cut short, damaged or not a minirl checkpoint") from None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        number, writer = int(content["format"]), str(content["minirl"])
    except Exception:
        raise CheckpointError(f"{path} is not a minirl checkpoint") from None
    if number > FORMAT:
        raise CheckpointError(
            f"{path} has format {number}, from minirl {writer}, and this version reads up to "
            f"format {FORMAT}: upgrade minirl"
        )
    if number == 1 and "policy" in content:
        with interpreting(path):
            content["policy"]["value_units"] = _recorded_units(content)
    return dict(content)


def value_units(settings: Mapping[str, Any], is_atari: bool) -> dict[str, bool]:
    """The settings that decide in which units a network's values are."""
    clip = settings["clip_rewards"]
    return {
        "normalize_rewards": settings["normalize_rewards"],
        "clip_rewards": is_atari if clip == "none" else clip,
        "value_rescaling": settings.get("value_rescaling", False),
    }


def _recorded_units(content: dict[str, Any]) -> dict[str, bool]:
    """Format 1 has them among a run's settings. Of a policy alone, it tells only one."""
    policy = content["policy"]
    if "training" in content:
        return value_units(content["training"]["settings"], policy["spec"]["atari"] is not None)
    return {"normalize_rewards": policy["reward_scale"] != 1}


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Report an entry that is missing, or of the wrong kind, as the file's fault."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, AssertionError) as error:
        raise CheckpointError(f"{path} is not a whole minirl checkpoint ({error!r})") from None


def pack_network(network: Network) -> dict[str, Any]:
    return {
        "kind": network.kind,
        "spec": network.spec.to_dict(),
        "architecture": dataclasses.asdict(network.architecture),
        "weights": on_cpu(network.state_dict()),
        "reward_scale": network.reward_scale,
        "value_units": network.value_units,
        "epsilon": getattr(network, "epsilon", None),
        "own_class": _describe_own_class(type(network)),
    }


def _describe_own_class(kind: type[Network]) -> dict[str, str] | None:
    """Enough for `load` to notice that minirl's class would not act as the user's did."""
    if kind.__module__.startswith("minirl."):
        return None
    return {"name": kind.__name__, "fingerprint": fingerprint(kind)}


def rebuild_network(
    kind: type[Network], packed: dict[str, Any], own: Model | None, path: Path
) -> Network:
    """The inverse of `pack_network`. The caller knows which class `packed["kind"]` stands for."""
    with interpreting(path):
        weights, epsilon = packed["weights"], packed["epsilon"]
        reward_scale = packed["reward_scale"]
        spec, architecture = Spec.from_dict(packed["spec"]), Architecture(**packed["architecture"])
    with torch.random.fork_rng([], device_type="cuda"):  # initial weights use up random numbers
        network = build_network(kind, spec, architecture, own)
    load_weights(network, weights, path)
    network.reward_scale, network.value_units = reward_scale, packed.get("value_units", {})
    if epsilon is not None:
        network.epsilon = epsilon
    return network


def load_weights(network: torch.nn.Module, weights: dict[str, Any], path: Path) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split()[6:])
        raise CheckpointError(f"the weights in {path} do not fit this network: {reason}") from None


def on_cpu(content: Any) -> Any:
    if isinstance(content, Mapping):
        return {key: on_cpu(value) for key, value in content.items()}
    return content.detach().cpu() if isinstance(content, torch.Tensor) else content


def first_not_finite(content: Any, name: str = "") -> str | None:
    """The name of a tensor in nested dicts that holds NaN or infinity."""
    if isinstance(content, Mapping):
        names = (first_not_finite(value, f"{name}/{key}") for key, value in content.items())
        return next(filter(None, names), None)
    if not isinstance(content, torch.Tensor):
        return None
    # A user's module may hold infinities on purpose, as in an attention mask.
    is_users = ".encoder.module." in name or "torso.module." in name
    bad = content.isnan() if is_users else ~content.isfinite()
    return name if bad.any() else None
