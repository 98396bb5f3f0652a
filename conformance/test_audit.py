"""The audit's rules, read from a few updates of a torch library, with no learned value to trust."""

from minirl.audit.rules import RULES
from minirl.testing import cases
from minirl.testing.exact import rule_check, settings_check

SEQUENCES = cases.having(cases.PRIORITIZED, recurrent=True)
CASES = cases.EACH_FEATURE + cases.MASKED_RECURRENT + cases.N_STEP + cases.PRIORITIZED + SEQUENCES
CASES += cases.TWO_LEARNERS + cases.ACTORS
QUICK = cases.PLAIN + cases.only(cases.MASKED + cases.RECURRENT, "ppo")
QUICK += cases.only(cases.MASKED_RECURRENT, "dqn")

for name, rule in RULES.items():
    if rule.algorithms:
        globals()[f"test_audit_{name}"] = rule_check(name, CASES, QUICK)

test_audit_settings = settings_check(CASES, QUICK)
