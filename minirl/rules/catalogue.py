"""Reads the records in records/. docs/contributing.md describes their fields."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

ALGORITHMS = (
    *("ppo", "a2c", "appo", "impala", "reinforce", "dqn", "c51", "qrdqn", "pqn"),
    *("sac", "td3", "ddpg"),
)
ADAPTED = "ppo", "appo", "dqn"  # an adapter, and so a probe, has only these
# The files of records. In this order, and then in its own, they list the rules worst first.
TOPICS = (
    *("values", "returns", "policy", "clipping", "target_network", "masks", "memory", "learners"),
    *("critics", "updates", "exploration", "replay", "actions", "observations", "normalization"),
    *("equivalences", "contracts", "checkpoints", "atari", "formulas"),
)


class Fault(NamedTuple):
    """A diagnosis: what is wrong, and what to change."""

    name: str
    fix: str
    explains: tuple[str, ...] = ()  # the keys of other rules' faults that it brings along


class Faults:
    """Judges and probes name a fault by its key in the records, as `faults.KEY`."""

    def __init__(self, by_key: dict[str, Fault]) -> None:
        vars(self).update(by_key)

    def __getattr__(self, key: str) -> Fault:
        raise AttributeError(f"no record has the fault {key}")


@dataclass(frozen=True)
class Rule:
    name: str
    topic: str
    sentence: str
    fix: str
    faults: tuple[Fault, ...]  # that a failure may be named as
    algorithms: tuple[str, ...]
    rests_on: tuple[str, ...]  # rules whose failure may break this one too
    probes_rest_on: tuple[str, ...]  # further ones, which may spoil only a training
    needs: str | None = None  # the feature that it is about: masks, memory or learners
    unless: str | None = None  # a feature that has another rule in its place
    audit: Literal["core", "minor"] | None = None  # an audit is incomplete without a core rule
    setting: str | None = None  # that the audit can hold against the one that an adapter was given

    def holds_for(self, algorithm: str, features: Collection[str]) -> bool:
        has_feature = self.needs in (None, *features) and self.unless not in features
        return algorithm in self.algorithms and has_feature

    @property
    def scope(self) -> str:
        algorithms = "all" if self.algorithms == ALGORITHMS else " ".join(self.algorithms)
        return f"{algorithms}, with {self.needs}" if self.needs else algorithms


def rules_of(algorithm: str, features: Collection[str] = ()) -> list[str]:
    """Those that the audit reads in such a trainer, once it knows the algorithm."""
    read = (rule for rule in RULES.values() if rule.audit and rule.name != "algorithm")
    return [rule.name for rule in read if rule.holds_for(algorithm, features)]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "records" / f"{name}.toml").read_text("utf-8"))


def _unwrapped(text: str) -> str:
    return " ".join(text.split())


def _fault(entry: str | dict[str, str], rules_fix: str) -> Fault:
    table = {"name": entry, "fix": rules_fix} if isinstance(entry, str) else entry
    explains = tuple(table.get("explains", "").split())
    return Fault(_unwrapped(table["name"]), _unwrapped(table["fix"]), explains)


def group(names: str) -> list[str]:
    """Those names, with each of groups.toml replaced by its members."""
    parts = (group(_GROUPS[name]) if name in _GROUPS else [name] for name in names.split())
    return list(dict.fromkeys(name for part in parts for name in part))


def _rule(name: str, topic: str, record: dict[str, Any]) -> Rule:
    keys = [*record.pop("faults", ()), *record.pop("shared_faults", "").split()]
    everywhere = " ".join(ALGORITHMS if "audit" in record else ADAPTED)
    return Rule(
        name,
        topic,
        sentence=_unwrapped(record.pop("sentence")),
        fix=_unwrapped(record.pop("fix")),
        faults=tuple(getattr(faults, key) for key in keys),
        algorithms=tuple(group(record.pop("algorithms", everywhere))),
        rests_on=tuple(group(record.pop("rests_on", ""))),
        probes_rest_on=tuple(group(record.pop("probes_rest_on", ""))),
        **record,
    )


_GROUPS = _read("groups")
_RECORDS = [(name, topic, record) for topic in TOPICS for name, record in _read(topic).items()]

faults = Faults(
    {
        key: _fault(entry, record["fix"])
        for *_, record in _RECORDS
        for key, entry in record.get("faults", {}).items()
    }
)
RULES = {name: _rule(name, topic, record) for name, topic, record in _RECORDS}
