"""Playing a network in envs, and recording the rows."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Inputs, Rows, row_dtype
from minirl.core.networks import Network
from minirl.core.transfers import fetch
from minirl.envs.base import Envs
from minirl.runner.late_rewards import HeldRows
from minirl.runner.sampling import ActionSampler


class Collector:
    """Episodes and recurrent state carry on from one `collect` to the next."""

    def __init__(self, envs: Envs, network: Network, seed: int, greedy: bool = False) -> None:
        self.envs, self.network, self.greedy = envs, network, greedy
        self.device = network.device
        # Inference mode is a little faster on the CPU, but spoils tensors that an encoder keeps.
        is_plain = self.device.type == "cpu" and not network.architecture.own_encoder
        self.no_gradients = torch.inference_mode if is_plain else torch.no_grad
        self.dtype = row_dtype(envs.spec, network.state_size)
        self.state: Tensor = torch.zeros(envs.columns, network.state_size, device=self.device)
        self.pending = np.zeros(envs.columns, self.dtype)  # observed, and not yet acted on
        self.backlog: list[list[np.void]] = [[] for _ in range(envs.columns)]
        self.held = HeldRows(envs) if envs.columns > envs.copies else None
        envs.reset(self.pending, seed)

    def collect(self, length: int) -> Rows:
        """-> [length + 1, B]. The last row comes again as the first of the next rollout."""
        rows = np.zeros((length + 1, self.envs.columns), self.dtype)
        sampler = ActionSampler(length, self.greedy, self.network.needs_log_probs)
        if self.envs.resets_in_same_step:
            return self._collect_with_backlog(rows, sampler)
        if self.held is not None:
            return self._collect_with_late_rewards(rows, sampler, self.held)
        rows[0] = self.pending
        for row, next_row in pairwise(rows):
            self._step(row, next_row, sampler)
        self._note_log_probs(rows[:-1], sampler)
        self.pending = rows[-1].copy()
        return rows

    def play(self, row: Rows, next_row: Rows) -> Rows | None:
        """Act on `row` [B], and fill the zeroed `next_row`."""
        sampler = ActionSampler(1, self.greedy, self.network.needs_log_probs)
        final = self._step(row, next_row, sampler)
        self._note_log_probs([row], sampler)
        return final

    def _step(self, row: Rows, next_row: Rows, sampler: ActionSampler) -> Rows | None:
        inputs = Inputs.from_rows(row[None], self.device)
        with self.no_gradients():
            policy, self.state = self.network.advance(inputs, self.state)
            results = [(row["action"], sampler.sample(policy))]
        if self.network.state_size:
            results.append((next_row["state"], self.state))
        fetch(results)
        return self.envs.step(row, next_row)

    def _note_log_probs(self, played: Rows | list[Rows], sampler: ActionSampler) -> None:
        if sampler.keeps_log_probs and len(played):
            actions = np.array([row["action"] for row in played])
            with self.no_gradients():
                log_probs = sampler.log_probs(actions).cpu().numpy()
            for row, numbers in zip(played, log_probs, strict=True):
                row["log_prob"] = numbers

    def _collect_with_backlog(self, rows: Rows, sampler: ActionSampler) -> Rows:
        """Insert the final rows of envs that reset within the step that ends an episode.

        Each such row puts its column one further ahead of the others, and what does not fit waits
        for the next rollout. A column that has fallen behind catches up between two episodes,
        where more invalid rows do no harm. So the backlog stays short.
        """
        length, played = len(rows) - 1, []
        while min(map(len, self.backlog)) < length:
            row, self.pending = self.pending, np.zeros(self.envs.columns, self.dtype)
            final = self._step(row, self.pending, sampler)
            played.append(row)
            lead = max(map(len, self.backlog)) + 1
            for index, column in enumerate(self.backlog):
                column.append(row[index])  # a view, which will get its log-probability
                if final is not None and self.pending["first"][index]:
                    column += [final[index]] * max(1, lead - len(column))
        self._note_log_probs(played, sampler)
        for index, column in enumerate(self.backlog):
            rows[:, index] = [*column, self.pending[index]][: length + 1]
            del column[:length]
        return rows

    def _collect_with_late_rewards(
        self, rows: Rows, sampler: ActionSampler, held: HeldRows
    ) -> Rows:
        """Play on while an agent that has left may still be paid. The surplus waits its turn."""
        length, played = len(rows) - 1, []
        while len(held.rows) < length:
            row, self.pending = self.pending, np.zeros_like(self.pending)
            self._step(row, self.pending, sampler)
            held.add(row, self.pending)
            played.append(row)
        self._note_log_probs(played, sampler)
        while held.may_be_paid(length):
            row, self.pending = self.pending, np.zeros_like(self.pending)
            self.play(row, self.pending)
            held.add(row, self.pending)
        for time, row in enumerate(held.release(length, self.pending)):
            rows[time] = row
        return rows


def start_collecting(open_envs: Callable[[], Envs], network: Network, seed: int) -> Collector:
    """A collector for training. The caller closes its `envs`."""
    envs = open_envs()
    envs.needs_final_obs, envs.needs_final_mask = True, network.bootstraps_with_mask
    try:
        return Collector(envs, network, seed)
    except BaseException:
        envs.close()
        raise
