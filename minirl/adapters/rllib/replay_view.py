"""RLlib's episode replay buffers, sampled with the arguments that its DQN passes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from ray.rllib.core import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from minirl.testing import Draw, ReplaySpec, Step, Unsupported


class Replay:
    def __init__(self, spec: ReplaySpec) -> None:
        self.spec = spec
        self.window = spec.burn_in + spec.sequence_length if spec.sequence_length > 1 else 0
        if spec.prioritized and self.window:
            raise Unsupported("RLlib's prioritized buffer draws no sequences")
        kind = PrioritizedEpisodeReplayBuffer if spec.prioritized else EpisodeReplayBuffer
        self.buffer = kind(spec.capacity, alpha=spec.alpha)
        self.buffer.rng = np.random.default_rng(spec.seed)  # the constructor takes no seed
        self.episodes_added = 0

    def add(self, episode: Sequence[Step]) -> None:
        stored = SingleAgentEpisode()
        stored.add_env_reset(episode[0].observation)
        states_after = [step.state for step in episode[1:]] + [np.nan]  # the last starts nothing
        for step, state in zip(episode, states_after, strict=True):
            stored.add_env_step(
                step.next_observation,
                step.action,
                step.reward,
                terminated=step.terminated,
                truncated=step.truncated,
                extra_model_outputs={Columns.STATE_OUT: state},
            )
        self.buffer.add(stored.to_numpy())
        self.episodes_added += 1

    def sample(self, size: int) -> list[Draw]:
        pieces = self.buffer.sample(
            num_items=size * (self.window + 1),  # it counts observations, not sequences
            n_step=1,
            batch_length_T=self.window,
            lookback=int(self.window > 0),
            min_batch_length_T=self.spec.burn_in,
            beta=self.spec.beta,
            sample_episodes=True,
        )
        slots = self.buffer._last_sampled_indices or [None] * size
        return [self._draw(piece, slot) for piece, slot in zip(pieces[:size], slots, strict=True)]

    def set_priorities(self, draws: Sequence[Draw], priorities: Sequence[float]) -> None:
        if any(added != self.episodes_added for added, _ in (draw.key for draw in draws)):
            raise Unsupported("RLlib updates priorities at once, before anything more is added")
        # RLlib updates whatever it drew last, and takes no indices.
        self.buffer._last_sampled_indices = [slot for _, slot in (draw.key for draw in draws)]
        self.buffer.update_priorities(np.array(priorities))

    def weight_scale(self) -> Literal["buffer"]:
        return "buffer"

    def _draw(self, piece: Any, slot: int | None) -> Draw:
        steps = [
            Step(
                observation=float(piece.get_observations(t)),
                action=int(piece.get_actions(t)),
                reward=float(piece.get_rewards(t)),
                next_observation=float(piece.get_observations(t + 1)),
                terminated=bool(piece.is_terminated) and t == len(piece) - 1,
                first=piece.t_started + t == 0,
            )
            for t in range(len(piece))
        ]
        state = 0.0
        if self.window and piece.t_started > 0:  # where the learner's connector looks for it
            state = piece.get_extra_model_outputs(Columns.STATE_OUT, -1, neg_index_as_lookback=True)
        return Draw(
            steps=steps,
            burn_in=self.spec.burn_in,
            state=float(state),
            weight=float(piece.get_extra_model_outputs("weights", 0)),
            key=(self.episodes_added, slot),
        )
