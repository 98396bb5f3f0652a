"""From stored observations to features [N, F]."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from minirl.core.batch import Rows
from minirl.core.config import ConvLayers
from minirl.core.learners import Learners
from minirl.core.normalization import Standardizer
from minirl.core.spaces import Leaf, Spec
from minirl.errors import SettingsError
from minirl.system.memory import require_memory

# A module, a function or class that builds one, or "file.py:name" or "module:name" of either.
Encoder = nn.Module | Callable[[], nn.Module] | str

# In place, which saves memory and makes ELU's gradient much cheaper.
Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "elu": partial(nn.functional.elu, inplace=True),
}

NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
NATURE_CNN_MIN_SIDE = 36
# A CPU convolves images a few megabytes at a time. Larger tensors fall out of its cache, and their
# memory comes fresh from the system each time, page by page.
CPU_CHUNK_PIXELS = 2**20


def is_large_image(leaf: Leaf) -> bool:
    return leaf.is_image and min(leaf.shape[1:]) >= NATURE_CNN_MIN_SIDE


def float_shape(leaf: Leaf) -> tuple[int, ...]:
    """The shape of one observation of this leaf after the `Preprocessor`."""
    return (sum(leaf.categories),) if leaf.categories else leaf.shape


def initialize(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Preprocessor(nn.Module):
    """Leaves [T, B, ...] -> float32 [T * B, ...]: one-hot categories, and numbers standardised or
    as they are. Frames stay uint8 up to here, so they cross to a GPU at a quarter of the size."""

    def __init__(self, spec: Spec, normalize: bool) -> None:
        super().__init__()
        self.leaves = spec.leaves
        numeric = {str(i): leaf for i, leaf in enumerate(self.leaves) if not leaf.categories}
        if normalize and not numeric:
            raise SettingsError("normalize_observations has no effect on discrete observations")
        self.standardizers = nn.ModuleDict(
            {
                i: Standardizer(leaf.shape, leaf.is_pixels)
                for i, leaf in numeric.items()
                if normalize
            }
        )
        self.normalize = normalize

    def forward(self, obs: dict[str, Tensor], keep_bytes: bool = False) -> list[Tensor]:
        """With `keep_bytes`, images of pixels are left for the `DefaultEncoder` to widen."""
        results = []
        for i, leaf in enumerate(self.leaves):
            values = obs[leaf.name].flatten(0, 1)
            if leaf.categories:
                parts = map(nn.functional.one_hot, values.unbind(1), leaf.categories)
                results.append(torch.cat(list(parts), 1).float())
            elif self.normalize:
                results.append(self.standardizers[str(i)](values))
            elif keep_bytes and leaf.is_pixels and leaf.is_image:
                results.append(values)
            else:
                results.append(values.float())
        return results

    def observe(self, rows: Rows, learners: Learners) -> None:
        """Update the running statistics from valid rows, [N]."""
        for i, standardizer in self.standardizers.items():
            assert isinstance(standardizer, Standardizer)
            standardizer.update(torch.from_numpy(rows[self.leaves[int(i)].name].copy()), learners)


class DefaultEncoder(nn.Module):
    """Convolutions on each image, and everything flattened side by side."""

    def __init__(
        self, spec: Spec, layers: ConvLayers | None, activation: Activation, scaled: bool
    ) -> None:
        super().__init__()
        self.leaves, self.activation, self.scaled = spec.leaves, activation, scaled
        self.convolutions = nn.ModuleDict()
        self.size = 0
        for i, leaf in enumerate(self.leaves):
            shape = float_shape(leaf)
            if leaf.is_image:
                self.convolutions[str(i)], shape = _convolutions(leaf, layers)
            self.size += math.prod(shape)

    def forward(self, leaves: list[Tensor]) -> Tensor:
        features = []
        for i, (leaf, values) in enumerate(zip(self.leaves, leaves, strict=True)):
            if leaf.is_image:
                size = max(1, CPU_CHUNK_PIXELS // math.prod(leaf.shape))
                is_cut = values.is_cpu and not torch.compiler.is_exporting() and len(values) > size
                chunks = values.split(size) if is_cut else [values]
                parts = [self._convolve(i, chunk) for chunk in chunks]
                values = parts[0] if len(parts) == 1 else torch.cat(parts)
            elif leaf.is_pixels and not self.scaled:
                values = values / 255
            features.append(values if values.dim() == 2 else values.reshape(len(values), -1))
        return features[0] if len(features) == 1 else torch.cat(features, 1)

    def _convolve(self, index: int, images: Tensor) -> Tensor:
        """[N, C, H, W] -> [N, F]. channels_last changes the memory order alone, and is faster."""
        values = images.contiguous(memory_format=torch.channels_last)
        if self.leaves[index].is_pixels and not self.scaled:
            values = values.to(torch.float32, copy=True).div_(255)
        for convolution in self.convolutions[str(index)].children():
            values = self.activation(convolution(values))
        return values.flatten(1)


def _convolutions(leaf: Leaf, layers: ConvLayers | None) -> tuple[nn.Module, tuple[int, ...]]:
    channels, height, width = leaf.shape
    if layers is None:
        side = min(height, width)
        small = ((16, min(3, side), 1 if side < 12 else 2),)
        layers = NATURE_CNN if is_large_image(leaf) else small
    stack = nn.ModuleList()
    for outputs, kernel, stride in layers:
        if kernel > min(height, width):
            raise SettingsError(
                f"conv_layers shrink {leaf.name} {leaf.shape} to {height}x{width}, which is less "
                f"than the next kernel ({kernel}): use fewer layers, or smaller kernels or strides"
            )
        needed = 16 * channels * outputs * kernel**2  # with a gradient and Adam's two moments
        require_memory(needed, "the convolutions", "lower the channels in conv_layers")
        stack.append(initialize(nn.Conv2d(channels, outputs, kernel, stride)))
        channels, height, width = outputs, *((n - kernel) // stride + 1 for n in (height, width))
    stack.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return stack, (channels, height, width)
