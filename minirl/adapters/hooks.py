"""Looking into a torch network from outside."""

from collections.abc import Callable

import torch

from minirl.testing import Unsupported


def first_convolution_input(network: torch.nn.Module, act: Callable[[], object]) -> torch.Tensor:
    """[channels, height, width]: what the network's first convolution gets while `act` runs."""
    first = next((m for m in network.modules() if isinstance(m, torch.nn.Conv2d)), None)
    if first is None:
        raise Unsupported("the network has no convolution")
    inputs: list[torch.Tensor] = []
    with first.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        act()
    return inputs[0][0].detach().cpu()
