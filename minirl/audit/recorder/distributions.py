"""Records the parameters of torch's distributions. A softmax is followed without them."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, distributions

from .stages import record_output
from .traces import Trace, trace_of

SOFTMAXES = distributions.Categorical, distributions.OneHotCategorical


def install() -> None:
    distributions.Distribution.set_default_validate_args(False)  # half of all operations
    for kind in vars(distributions).values():
        is_family = isinstance(kind, type) and issubclass(kind, distributions.Distribution)
        names = kind.arg_constraints if is_family and not issubclass(kind, SOFTMAXES) else None
        if names and isinstance(names, dict):
            _watch(kind)


def _watch(kind: Any) -> None:
    init, sample, signature = kind.__init__, kind.sample, inspect.signature(kind.__init__)

    @functools.wraps(init)
    def watched_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            return  # a part of another one, as a Beta's Dirichlet is
        with torch._C.DisableTorchFunction():
            if kind is distributions.Normal:
                _record_gaussian(self.loc, self.scale, std_is_input=True)
            elif kind is distributions.MultivariateNormal:
                std = self._unbroadcasted_scale_tril.diagonal(dim1=-2, dim2=-1)
                _record_gaussian(self.loc, std, std_is_input=False)
            else:
                given = signature.bind(self, *args, **kwargs).arguments
                named = {k: given[k] for k in kind.arg_constraints if given.get(k) is not None}
                self._minirl_trace = _record_parameters(kind.__name__, named)

    @functools.wraps(sample)
    def watched_sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A Gaussian's draw is known by its noise."""
        action = sample(self, *args, **kwargs)
        if trace := vars(self).get("_minirl_trace"):
            with torch._C.DisableTorchFunction():
                record_output(action, trace, "draw", "draw", tapped=False)
        return action

    kind.__init__, kind.sample = watched_init, watched_sample


def _record_parameters(family: str, parameters: dict[str, Any]) -> Trace | None:
    traced = [value for value in parameters.values() if (t := trace_of(value)) and t.outputs]
    lead = trace_of(traced[0]) if traced else None
    for name, value in parameters.items() if lead else ():
        trace, path = trace_of(value), f"{family}.{name}"
        if trace and trace.outputs:
            record_output(value, trace, "parameter", path)
        elif lead:
            fixed = torch.as_tensor(value).expand_as(traced[0])
            record_output(fixed, lead._replace(outputs=()), "parameter", path, tapped=False)
    return lead


def _record_gaussian(mean: Tensor, std: Tensor, std_is_input: bool) -> None:
    """`std_is_input` says whether the distribution computes with this very tensor."""
    trace, std_trace = trace_of(mean), trace_of(std)
    if trace is None or not trace.outputs:
        return
    if trace.stage != "mean" or not trace.exact:
        record_output(mean, trace, "mean", "mean")
    if std_trace is not None and std_trace.outputs and std_is_input:
        record_output(std, std_trace._replace(rows=trace.rows), "std", "std")
    else:  # from a bare parameter, whose own gradient is recorded
        record_output(std.expand_as(mean), trace._replace(outputs=()), "std", "std", tapped=False)
