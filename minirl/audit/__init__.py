"""The audit: run a torch RL script, unedited, and read what it computes from its gradients.

Data flows one way. `recorder/` runs inside the script and sends records, `table/` arranges them,
`judges/` turn the table into findings, and `report` hands those to `minirl.rules`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minirl.audit.cases import audit_tests
    from minirl.audit.envs import EnvFactory
    from minirl.audit.function import audit
    from minirl.rules.report import Report

__all__ = ["EnvFactory", "Report", "audit", "audit_tests"]

# Imported on first use, so that the command waits for neither pytest nor gymnasium.
_MODULES = {"EnvFactory": "envs", "Report": "report", "audit": "function", "audit_tests": "cases"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'minirl.audit' has no attribute {name!r}")
    return getattr(import_module(f"minirl.audit.{_MODULES[name]}"), name)
