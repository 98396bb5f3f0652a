"""A seeded sample of the mutants that run and change a training, and what catches each."""

import hashlib
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from nightly.suite import screening
from nightly.suite.mutations import Mutant, mutants_of

SEED = 0
MOST_CASES = 2  # of those that a mutant changes: the others are not checked, to save time
FILES = {
    "sb3": [
        f"stable_baselines3/{name}.py"
        for name in (
            *("ppo/ppo", "dqn/dqn", "dqn/policies", "common/policies", "common/distributions"),
            *("common/buffers", "common/on_policy_algorithm", "common/off_policy_algorithm"),
        )
    ],
    "reference": [
        f"minirl/{name}.py"
        for name in (
            *("ppo", "appo", "dqn", "replay", "masking", "recurrent", "runner/rollout"),
            *("core/distributions", "core/normalization", "core/optimizer"),
        )
    ],
}
SURVIVORS = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Sampled:
    mutant: Mutant
    cases: list[str]  # whose training it changes

    def __str__(self):
        return self.mutant.name


def sample(adapter, size):
    """Mutants are ranked by a hash of their names, so an edit elsewhere leaves the sample alone."""
    baselines = screening.in_a_new_process(screening.baselines, adapter, seconds=300)
    mutants = [mutant for file in FILES[adapter] for mutant in mutants_of(file)]
    mutants.sort(key=lambda mutant: hashlib.sha256(f"{SEED} {mutant}".encode()).digest())
    unchanged = _screen(adapter, mutants[0].site, [each for each, _ in baselines])
    assert unchanged == [], "a seed does not repeat"

    sampled = []
    for mutant in mutants:
        place = mutant.file.removesuffix(".py").replace("/", "."), mutant.line
        reaching = [each for each, lines in baselines if place in lines]
        if reaching and len(sampled) < size:
            with tempfile.TemporaryDirectory() as folder:
                if cases := _screen(adapter, mutant.plant(Path(folder)), reaching):
                    sampled.append(Sampled(mutant, cases))
    return sampled


def _screen(adapter, site, baselines):
    return screening.in_a_new_process(screening.changed_cases, adapter, site, baselines, MOST_CASES)


def catcher_of(sampled, folder):
    """The first cell that the mutant fails, or None."""
    result = sampled.mutant.first_failure(folder, sampled.cases)
    return result and f"{result.cell}: {result.verdict}"
