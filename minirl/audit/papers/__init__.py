"""The papers that the audit holds a script against, one file each. A user's may start from any.

A paper's `target` is what a value is pulled to. Its `policy_loss`, or its `value_loss` where there
is no single target, gives each term for each row. The audit finds each term's weight by itself.
"""

from minirl.audit.engine.settings import choice, number, threshold
from minirl.audit.engine.step import Step
from minirl.audit.papers.a2c import A2C
from minirl.audit.papers.appo import APPO
from minirl.audit.papers.c51 import C51
from minirl.audit.papers.dqn import DQN
from minirl.audit.papers.impala import IMPALA
from minirl.audit.papers.paper import Paper
from minirl.audit.papers.ppo import PPO
from minirl.audit.papers.pqn import PQN
from minirl.audit.papers.qrdqn import QRDQN
from minirl.audit.papers.reinforce import REINFORCE, REINFORCEWithBaseline
from minirl.audit.papers.sac import SAC, DiscreteSAC
from minirl.audit.papers.td3 import DDPG, TD3

__all__ = ["A2C", "APPO", "C51", "DDPG", "DQN", "IMPALA", "PPO", "PQN", "QRDQN", "REINFORCE"]
__all__ += ["SAC", "TD3", "DiscreteSAC", "Paper", "REINFORCEWithBaseline"]
__all__ += ["Step", "choice", "number", "threshold"]
