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

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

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
        length, columns = first.shape
        cuts = first.cpu().numpy() | (np.arange(length) == 0)[:, None]
        column, start = np.nonzero(cuts.T)  # [episodes], column by column
        lengths = np.diff(column * length + start, append=cuts.size)
        is_new = take(first.flatten(), start * columns + column).squeeze(1)
        states = clear(take(state, column), is_new)

        outputs: list[Tensor] = []
        places = np.zeros(cuts.size, np.int64)  # where each row's output will be
        for episodes in similar_lengths(lengths):
            times = np.arange(lengths[episodes].max())[:, None]
            real = times < lengths[episodes]  # [longest, episodes]; the rest is padding
            rows = (start[episodes] + times * real) * columns + column[episodes]
            places[rows[real]] = sum(map(len, outputs)) + np.flatnonzero(real)
            unrolled = self._unroll(take(inputs, rows), take(states, episodes))
            outputs.append(unrolled.flatten(0, 1))
        return take(torch.cat(outputs), places)

    def _unroll(self, inputs: Tensor, state: Tensor) -> Tensor:
        parts = [part.contiguous() for part in state[None].split(self.size, dim=-1)]
        outputs: Tensor = self.rnn(inputs, parts if len(parts) > 1 else parts[0])[0]
        return outputs


def clear(state: Tensor, first: Tensor) -> Tensor:
    return state.masked_fill(first.unsqueeze(-1), 0)


def take(rows: Tensor, indices: NDArray[np.int64]) -> Tensor:
    """rows[indices], with a faster gradient, and without waiting for a GPU."""
    flat = torch.from_numpy(indices.ravel()).to(rows.device, non_blocking=True)
    return rows.index_select(0, flat).view(*indices.shape, -1)


def similar_lengths(lengths: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """Groups of indices. Usually there is one, but many short episodes beside a long one would
    be nearly all padding."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        padded = lengths[left[0]] * np.arange(1, len(left) + 1)
        count = np.count_nonzero(padded <= MAX_PADDING * lengths[left].cumsum())
        yield left[:count]
        left = left[count:]
