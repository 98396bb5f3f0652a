"""The recurrent core, and the one place where its state is reset.

The state is a single [B, state_size] tensor: an LSTM's h and c lie side by side in it, and cannot
be reset or stored apart. A network without memory has a state of size zero.

The state is cleared *before* a row that starts an episode, not after a step that ends one. The
final observation's row lies between the two, and a truncated episode is bootstrapped from it, with
the memory that led there.

`step` is the definition, and the actor uses it. `forward` gives the learner the same outputs for
whole sequences, several times faster.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Indices = NDArray[np.int64]

MAX_PADDING = 4  # padding may make a group of episodes this many times as large


class RecurrentCore(nn.Module):
    def __init__(self, cell: str, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, size) if cell == "lstm" else nn.GRU(inputs, size)
        self.size, self.state_size = size, 2 * size if cell == "lstm" else size
        input_weights, state_weights, input_bias, state_bias = self.rnn.parameters()
        nn.init.orthogonal_(input_weights)
        nn.init.orthogonal_(state_weights)
        nn.init.zeros_(input_bias)
        nn.init.zeros_(state_bias)
        # The second gate of either cell says how much to keep. Starting it open lets gradients
        # reach far back (Jozefowicz et al., 2015).
        nn.init.ones_(input_bias[size : 2 * size])

    def step(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """inputs [B, F], first [B], state [B, S] -> outputs [B, size], the next state."""
        state, weights = clear(state, first), self.rnn.all_weights[0]
        if isinstance(self.rnn, nn.GRU):
            h = torch.gru_cell(inputs, state, *weights)
            return h, h
        h, c = torch.lstm_cell(inputs, state.chunk(2, dim=-1), *weights)
        return h, torch.cat([h, c], dim=-1)

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """inputs [T * B, F], first [T, B], state [B, S] -> outputs [T * B, size].

        Torch's fused kernel cannot reset a state on its way. So the columns are cut into episodes,
        and these run side by side, each padded at its end.
        """
        layout = lay_out(first.cpu().numpy().tobytes(), *first.shape)
        is_new = take(first.flatten(), layout.first_rows).squeeze(1)
        states = clear(take(state, layout.first_rows % first.shape[1]), is_new)
        outputs = [
            self._unroll(take(inputs, rows), take(states, episodes)).flatten(0, 1)
            for episodes, rows in layout.groups
        ]
        return take(torch.cat(outputs), layout.places)

    def _unroll(self, inputs: Tensor, state: Tensor) -> Tensor:
        parts = [part.contiguous() for part in state[None].split(self.size, dim=-1)]
        outputs: Tensor = self.rnn(inputs, parts if len(parts) > 1 else parts[0])[0]
        return outputs


def clear(state: Tensor, first: Tensor) -> Tensor:
    return state.masked_fill(first.unsqueeze(-1), 0)


def take(rows: Tensor, indices: Indices) -> Tensor:
    """rows[indices], with a faster gradient, and without waiting for a GPU."""
    flat = torch.from_numpy(indices.ravel()).to(rows.device, non_blocking=True)
    return rows.index_select(0, flat).view(*indices.shape, -1)


class Layout(NamedTuple):
    """Where the episodes of a [T, B] batch are. A row's number is t * B + column."""

    first_rows: Indices  # [episodes], column by column
    groups: list[tuple[Indices, Indices]]  # of episodes that run together, and their padded rows
    places: Indices  # [T * B]: where each row is among those of all groups


@lru_cache(maxsize=1)  # the critic asks what the actor did, and the online network the target
def lay_out(first: bytes, length: int, columns: int) -> Layout:
    cuts = np.frombuffer(first, bool).reshape(length, columns) | (np.arange(length) == 0)[:, None]
    column, start = np.nonzero(cuts.T)  # [episodes]
    lengths = np.diff(column * length + start, append=cuts.size)
    groups, places, placed = [], np.zeros(cuts.size, np.int64), 0
    for episodes in similar_lengths(lengths):
        times = np.arange(lengths[episodes].max())[:, None]
        real = times < lengths[episodes]  # [longest, episodes]; the rest is padding
        rows = (start[episodes] + times * real) * columns + column[episodes]
        places[rows[real]] = placed + np.flatnonzero(real)
        placed += rows.size
        groups.append((episodes, rows))
    return Layout(start * columns + column, groups, places)


def similar_lengths(lengths: Indices) -> Iterator[Indices]:
    """Groups of indices. Usually there is one, but many short episodes beside a long one would
    be nearly all padding."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        padded = lengths[left[0]] * np.arange(1, len(left) + 1)
        count = np.count_nonzero(padded <= MAX_PADDING * lengths[left].cumsum())
        yield left[:count]
        left = left[count:]
