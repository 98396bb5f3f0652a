"""Reading an RLModule outside training: episode, connectors, module, connectors."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.apis.target_network_api import TARGET_NETWORK_ACTION_DIST_INPUTS
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from minirl.adapters.rllib.config import Env, preprocessing, with_rllib_keys
from minirl.testing import History, Snapshot, Task, Unsupported


class Inference:
    """One learner's module, behind the algorithm's connectors as they are now.

    It has to be a learner's: the samplers' copies have no critic and no target network.
    """

    def __init__(self, module: Any, algorithm: Any, task: Task) -> None:
        self.module, self.task = module, task
        config = algorithm.config.copy(copy_frozen=False)
        config.env_runners(env_to_module_connector=preprocessing(task, frozen=True))
        self.env = Env(config.env_config)
        self.to_module = config.build_env_to_module_connector(self.env)
        self.to_env = config.build_module_to_env_connector(self.env)
        if task.normalize_observations:
            state = algorithm.env_runner.get_state(COMPONENT_ENV_TO_MODULE_CONNECTOR)
            self.to_module.set_state(state[COMPONENT_ENV_TO_MODULE_CONNECTOR])

    def act(self, history: History, greedy: bool) -> Any:
        decision = self._decide(*self._play(history), explore=not greedy)
        return decision.get(Columns.ACTIONS_FOR_ENV, decision[Columns.ACTIONS])[0]

    def probabilities(self, history: History) -> torch.Tensor:
        return self._logits(history).softmax(-1)

    @torch.no_grad()
    def value(self, history: History) -> float:
        return float(self.module.compute_values(self._batch(history)))

    @torch.no_grad()
    def q_values(self, history: History) -> torch.Tensor:
        return torch.flatten(self.module.compute_q_values(self._batch(history))[QF_PREDS])

    def _logits(self, history: History) -> torch.Tensor:
        outputs = self.module.forward_inference(self._batch(history))
        return torch.flatten(outputs[Columns.ACTION_DIST_INPUTS])

    @torch.no_grad()
    def snapshot(self, updates: int) -> Snapshot:
        watched, is_dqn = self.task.watch, self.task.case.algorithm == "dqn"
        online = [(self.q_values if is_dqn else self._logits)(h).tolist() for h in watched]
        if not isinstance(self.module, TargetNetworkAPI):
            return Snapshot(updates, online, None)
        if self.task.case.recurrent and max(map(len, watched)) > 1:
            raise Unsupported("RLlib's target networks keep no recurrent state of their own")
        key = QF_PREDS if is_dqn else TARGET_NETWORK_ACTION_DIST_INPUTS
        target = [self.module.forward_target(self._batch(h))[key].flatten() for h in watched]
        return Snapshot(updates, online, torch.stack(target).numpy())

    def _batch(self, history: History) -> Any:
        return self._play(history)[0]

    def _play(self, history: History) -> tuple[Any, dict[str, Any]]:
        """The module's input for the last observation, and the context that connectors share."""
        seen = history if self.task.case.recurrent else history[-1:]
        first, *later = map(with_rllib_keys, seen) if self.task.case.masked else seen
        episode = SingleAgentEpisode()
        episode.add_env_reset(first)
        context = {"rl_module": self.module, "episodes": [episode], "shared_data": {}}
        for observation in later:
            batch = self.to_module(explore=False, **context)
            decision = self._decide(batch, context, explore=False)
            memory = {Columns.STATE_OUT: decision[Columns.STATE_OUT][0]}
            action = decision[Columns.ACTIONS][0]
            episode.add_env_step(observation, action, 0.0, extra_model_outputs=memory)
        return self.to_module(explore=False, **context), context

    def _decide(self, batch: Any, context: dict[str, Any], explore: bool) -> Any:
        if explore:
            outputs = self.module.forward_exploration(batch, t=self.task.steps)
        else:
            outputs = self.module.forward_inference(batch)
        return self.to_env(batch=outputs, explore=explore, **context)
