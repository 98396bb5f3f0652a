"""Building a user's own module, and calling it on observations."""

import copy
import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map

from minirl.core.encoders import Encoder, float_shape
from minirl.core.spaces import Spec
from minirl.errors import ModelShapeError, SettingsError
from minirl.system.usercode import import_object


class UserModule(nn.Module):
    """A user's encoder or model, called on observations in their own structure.

    It is always in eval mode, so the loss sees the outputs that chose the actions.
    """

    def __init__(self, spec: Spec, module: nn.Module) -> None:
        super().__init__()
        self.switched_off = sorted(
            {type(x).__name__ for x in module.modules() if _differs_in_training(x)}
        )
        for layer in module.modules():
            _force_eval_behaviour(layer)
            _register_as_buffers(layer)
        self.spec, self.module = spec, module.cpu()
        self.structure = spec.nest(spec.leaves.index)  # the observation's, with the leaves' numbers
        self.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN refuses a backward pass in eval mode
                layer.training = True
        return self

    def call(self, leaves: list[Tensor], *state: Any) -> Any:
        if self.module.training and not isinstance(self.module, nn.RNNBase):
            self.eval()  # someone has called policy.model.train()
        # It gets copies, since `x /= 255` would otherwise change the batch.
        return self.module(self._nest([leaf.clone() for leaf in leaves]), *state)

    @torch.no_grad()
    def try_on_zeros(self, name: str, batch: list[int], *state: Any) -> Any:
        """-> what the module returns. If it raises, the error names the layer."""
        calls: list[tuple[nn.Module, Any]] = []
        hooks = [
            layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args)))
            for layer in self.module.modules()
        ]
        try:
            zeros = [torch.zeros(*batch, *float_shape(leaf)) for leaf in self.spec.leaves]
            return self.call(zeros, *state)
        except Exception as error:
            if "device" in str(error):
                raise SettingsError(
                    f"the {name} must work on the device that it is moved to, and is tried on the "
                    "CPU first. Keep its tensors with register_buffer, and make new ones on "
                    f"obs.device: {error}"
                ) from error
            layer, args = calls[-1]
            got = [list(arg.shape) for arg in args if isinstance(arg, Tensor)]
            where = f"{type(layer).__name__}({layer.extra_repr()})"
            raise ModelShapeError(
                f"the {name} failed its dry run. {self.describe_input(batch)}, with images channel "
                f"first. The last layer reached was {where}, with input "
                f"{got[0] if got else '...'}: {error}"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()

    def describe_input(self, batch: list[int]) -> str:
        shapes = [[*batch, *float_shape(leaf)] for leaf in self.spec.leaves]
        return f"It is given float32 of shape {self._nest(shapes)}"

    def _nest(self, values: list[Any]) -> Any:
        return tree_map(values.__getitem__, self.structure)


def _differs_in_training(layer: nn.Module) -> bool:
    """Whether it is one of torch's layers that would answer otherwise in training mode."""
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    words = "Dropout", "BatchNorm", "RReLU"
    return layer.training and any(word in type(layer).__name__ for word in words)


def _force_eval_behaviour(layer: nn.Module) -> None:
    """For the two layers that eval mode does not settle."""
    if isinstance(layer, nn.RNNBase):
        layer.dropout = 0.0
    if isinstance(layer, _BatchNorm) and layer.running_mean is None and layer.num_features:
        layer.register_buffer("running_mean", torch.zeros(layer.num_features), persistent=False)
        layer.register_buffer("running_var", torch.ones(layer.num_features), persistent=False)


def _register_as_buffers(layer: nn.Module) -> None:
    """A plain tensor on a GPU would stay there when its module moves. A buffer goes along."""
    for name, tensor in list(vars(layer).items()):
        if isinstance(tensor, Tensor) and tensor.device.type != "cpu":
            delattr(layer, name)
            layer.register_buffer(name, tensor.detach().contiguous(), persistent=False)


class UserEncoder(UserModule):
    """Tried once on zeros, to learn its output size."""

    def __init__(self, spec: Spec, encoder: Encoder) -> None:
        super().__init__(spec, build_module(encoder, "encoder"))
        rows = 3
        features = self.try_on_zeros("encoder", [rows])
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != rows:
            actual = list(features.shape) if isinstance(features, Tensor) else type(features)
            raise ModelShapeError(
                f"the encoder must return shape [{rows}, features], but returned {actual}. "
                f"{self.describe_input([rows])}. A module with heads of its own is given as model"
            )
        if features.dtype != torch.float32:
            raise ModelShapeError(f"the encoder must return float32, not {features.dtype}")
        self.size = features.shape[1]

    def forward(self, leaves: list[Tensor]) -> Tensor:
        features: Tensor = self.call(leaves)
        return features


def build_module(given: Any, name: str, *spaces: Any) -> nn.Module:
    """A module is copied. A factory gets the `spaces` if it needs any argument."""
    if isinstance(given, str):
        given = import_object(given)
    if isinstance(given, nn.Module):
        return _copy(given)
    arguments = () if _accepts(given) else spaces
    if not _accepts(given, *arguments):
        how = "with (observation_space, action_space)" if spaces else "without arguments"
        takes = f"takes {inspect.signature(given)}" if callable(given) else "cannot be called"
        raise SettingsError(
            f"{name} must be an nn.Module, or build one when called {how}, but it {takes}"
        )
    if not isinstance(module := given(*arguments), nn.Module):
        raise SettingsError(f"{name} must build an nn.Module, but returned {type(module).__name__}")
    return module


def _accepts(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def _copy(module: nn.Module) -> nn.Module:
    """Its weights are the starting point, and stay the caller's. Torch cannot copy the buffers of
    a lazy layer that has not run yet, so the copy gets new ones."""
    lazy = [b for b in module.buffers() if isinstance(b, nn.UninitializedBuffer)]
    return copy.deepcopy(module, {id(b): nn.UninitializedBuffer() for b in lazy})
