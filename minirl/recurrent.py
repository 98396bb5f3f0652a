"""The recurrent core, and the one place where its state is reset.

The actor calls it one row at a time and the learner on whole sequences, so both see the same
function. The state is a single [B, state_size] tensor: an LSTM's h and c lie side by side in it,
and cannot be reset or stored apart. A network without memory has a state of size zero.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn


class RecurrentCore(nn.Module):
    def __init__(self, cell: str, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, size) if cell == "lstm" else nn.GRU(inputs, size)
        self.state_size = 2 * size if cell == "lstm" else size
        for name, parameter in self.rnn.named_parameters():
            if name.startswith("weight"):
                nn.init.orthogonal_(parameter)
            else:
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """inputs [T, B, F], first [T, B], state [B, S] -> outputs [T, B, size], state [B, S].

        The state is cleared *before* a row that starts an episode, not after a step that ends
        one. The final observation's row lies between the two, and a truncated episode is
        bootstrapped from it, with the memory that led there.
        """
        # Between rows where some episode starts, torch's fused kernel runs the whole stretch.
        starts = (first[1:].any(1).nonzero()[:, 0] + 1).tolist() if len(first) > 1 else []
        outputs = []
        for start, stop in pairwise([0, *starts, len(first)]):
            state = torch.where(first[start, :, None], 0, state)
            output, state = self._run(inputs[start:stop], state)
            outputs.append(output)
        return torch.cat(outputs), state

    def _run(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.rnn, nn.GRU):
            outputs, h = self.rnn(inputs, state[None])
            return outputs, h[0]
        h, c = (half.contiguous() for half in state[None].chunk(2, dim=-1))
        outputs, (h, c) = self.rnn(inputs, (h, c))
        return outputs, torch.cat([h[0], c[0]], dim=-1)
