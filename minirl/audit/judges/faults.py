"""The name and the fix of each fault. Rules that fail with one name are reported as one cause."""

from minirl.audit.findings import Diagnosis

# Targets

CUT_OFF = Diagnosis(
    "the future is cut off at a step that ends nothing",
    "Remove the bootstrap only where this very step terminated. Check that the flag is not "
    "inverted, and not another step's.",
)
TRUNCATION_AS_TERMINATION = Diagnosis(
    "truncation treated as termination",
    "A time limit does not end the task. Where `truncated` is set, bootstrap from the value of the "
    "final observation; only `terminated` makes the future worth zero.",
)
ROLLOUT_END_AS_TERMINATION = Diagnosis(
    "a rollout's end treated as termination",
    "The episode goes on after the rollout. Evaluate the observation that follows its last step, "
    "and bootstrap from that.",
)
PAST_TERMINATION = Diagnosis(
    "bootstrap past a termination",
    "Multiply the bootstrap by `1 - terminated`, with the flag that this very step returned.",
)
NEXT_EPISODE = Diagnosis(
    "bootstrap from the next episode",
    "After an ending, the env may already have returned the next episode's first observation. Keep "
    "the final one for a time limit, and bootstrap from nothing after a termination.",
)
OWN_OBSERVATION = Diagnosis(
    "bootstrap from the step's own observation",
    "Bootstrap from the observation that the step led to. If that is what you store, copy it: it "
    "may share memory with the one before.",
)
SUM_RUNS_ON = Diagnosis(
    "the sum runs on into the next episode",
    "Stop the sum wherever this step ended its episode, by termination or by a time limit.",
)
SUM_RUNS_FORWARDS = Diagnosis(
    "the sum runs the wrong way in time", "Go through the steps from the last to the first."
)
LONG_DISCOUNT = Diagnosis(
    "a short window is discounted as a whole one",
    "Where an episode ends after m < n steps, discount the bootstrap by gamma^m.",
)
SHIFTED_REWARD = Diagnosis(
    "rewards are off by one step",
    "Store each reward with the observation and the action that earned it.",
)
LOST_REWARD = Diagnosis(
    "the reward is missing", "Add the step's reward. An ending removes only what follows it."
)
NEGATED_REWARD = Diagnosis(
    "the reward's sign is flipped",
    "Add the reward to the target. As it is, the agent learns to earn as little as it can.",
)
CRITIC_LEARNS_ADVANTAGE = Diagnosis(
    "the critic is trained on the advantage", "Add the old value to it to get the target."
)
BROADCAST_TARGETS = Diagnosis(
    "values and targets are broadcast against each other",
    "Give both the same shape. [N, 1] minus [N] is [N, N], which pairs each row with all.",
)
MISPLACED_TARGETS = Diagnosis(
    "targets belong to other rows", "Index the targets with the same shuffle as the observations."
)
HALF_RESCALED = Diagnosis(
    "values are rescaled one way only",
    "Undo h on the bootstrap, add the rewards, and apply h to the sum.",
)
OTHER_TARGET = Diagnosis("the target is not the paper's", "Make it follow the right formula.")

# The value loss

ATTACHED_TARGET = Diagnosis(
    "the target carries a gradient",
    "Compute targets under `torch.no_grad()`. As it is, the future is pulled to the past too.",
)
ATTACHED_ADVANTAGE = Diagnosis(
    "the advantage carries a gradient",
    "Detach the advantage, or compute it under `torch.no_grad()`.",
)
MAXIMIZED_ERROR = Diagnosis(
    "the value loss is maximised",
    "Add the value loss to what you minimise. The paper's objective is one to maximise.",
)
WRONG_VALUE_CLIP = Diagnosis(
    "the value clip stops the wrong rows",
    "Clamp the change from the old value, and take the larger of the two errors.",
)

# Rows

RESET_ROW = Diagnosis(
    "the reset between two episodes is trained on as a step",
    "Gymnasium's vector envs, from 1.0 on, spend the step after an ending on the reset and ignore "
    "its action. Mask that row out of every loss, or use `AutoresetMode.SAME_STEP`.",
)
FINAL_AS_FIRST = Diagnosis(
    "an episode's final observation stands in for the next one's first",
    "After a reset, go on from the observation that it returned. Copy before you overwrite it.",
)
NO_RESET = Diagnosis(
    "the script plays on after a termination",
    "Reset the env as soon as it terminates. If yours never does, list this rule with --known.",
)
NO_TERMINAL_STEPS = Diagnosis(
    "terminal steps are left out",
    "Store the step before you leave the episode's loop. It is the one that anchors all values.",
)
OLD_ROLLOUTS = Diagnosis("old rollouts are trained on", "Empty the buffer after each round.")
_SHUFFLE = "Shuffle all of the rollout's indices, and go through them in slices."
WITH_REPLACEMENT = Diagnosis("steps are drawn with replacement", _SHUFFLE)
UNEVEN_USE = Diagnosis("some steps are used less than others", _SHUFFLE)

# The policy

NOT_A_SOFTMAX = Diagnosis(
    "the policy is not a softmax of its logits",
    "Take one softmax, with `dim=-1`. Give `Categorical` probabilities as `probs=`.",
)
GREEDY = Diagnosis(
    "the policy acts greedily",
    "Sample the action while training. A policy gradient holds only for sampled actions.",
)
CLIPPED_ACTION = Diagnosis(
    "the clipped action is scored",
    "Store the action as it was drawn, and clip only the copy that goes to the env.",
)
OTHER_ACTION = Diagnosis(
    "the loss scores another action",
    "Store each action with the observation that it was taken from, and check that this moves on "
    "after each step. In the loss, give each row its own stored action.",
)
SEVERAL_ACTIONS = Diagnosis(
    "actions that were not taken are trained",
    "Take each row's own action with `gather`, and compare only that Q-value with the target.",
)
NO_BASELINE = Diagnosis(
    "the advantage is not target minus value", "Subtract the step's own value from its target."
)
SHIFTED_ADVANTAGE = Diagnosis(
    "advantages are off by one step", "Keep each advantage with the step that it is for."
)
BROADCAST_ADVANTAGES = Diagnosis(
    "no row's own advantage reaches the loss",
    "Give ratios and advantages the same shape: [N] times [N, 1] pairs each row with all. And keep "
    "the old log-probability out of the graph.",
)
NEGATED_ADVANTAGE = Diagnosis(
    "the advantage's sign is flipped",
    "Minimise minus the objective, and take the advantage as target minus value.",
)
ONE_AXIS = Diagnosis(
    "advantages are normalised along one axis",
    "Take the mean and the deviation over all elements, without `dim` or `axis`.",
)
ENTROPY_PENALTY = Diagnosis(
    "entropy is a penalty",
    "Subtract the entropy from the loss. If you compute it yourself, it is -sum(p log p).",
)
KL_REWARD = Diagnosis(
    "the KL term is a reward",
    "Add the KL term to the loss, so that it holds the policy near the one that acted.",
)

# The ratio and its clip

_RATIO = (
    "Store the action's log-probability when it is drawn, summed over its dimensions. The ratio "
    "is `exp(new - stored)`."
)
NO_RATIO = Diagnosis("the loss has no ratio", _RATIO)
INVERTED_RATIO = Diagnosis("the ratio is upside down", _RATIO)
ROOT_OF_RATIO = Diagnosis("log-probabilities are averaged, and not summed", _RATIO)
OTHER_POLICY = Diagnosis("the ratio is not against the policy that acted", _RATIO)
UNSTEADY_NETWORK = Diagnosis(
    "the network answers differently when it learns",
    "Take dropout and batch norm out of the policy. Update a normaliser after learning, or store "
    "the observations as the network saw them.",
)
STALE_ACTOR = Diagnosis(
    "the acting network lags behind the learning one",
    "Copy the new weights into the network that plays, after each round of updates.",
)
_OBJECTIVE = "Use the right formula. For a loss, negate all of it, after the min."
CLIPPED_LOSSES = Diagnosis("the clip stops losses", _OBJECTIVE)
NO_CLIP = Diagnosis("the ratio is not clipped", _OBJECTIVE)
OTHER_CLIP = Diagnosis("the clip is not on the ratio", _OBJECTIVE)

# DQN

NO_TARGET_NETWORK = Diagnosis(
    "the online network values its own bootstrap",
    "Value the next action with a separate copy of the network, which is refreshed now and then.",
)
SWAPPED_NETWORKS = Diagnosis(
    "double Q's networks are swapped", "The online network chooses, and the target one values."
)
NOT_THE_BEST = Diagnosis(
    "the bootstrap is not the best action's value",
    "Take the maximum over the next observation's actions, row by row.",
)
NEVER_REFRESHED = Diagnosis(
    "the target network is never refreshed",
    "Copy the online weights into the target, not the other way, and check that the condition for "
    "it is ever true.",
)
PARTLY_REFRESHED = Diagnosis("only part of the target network is refreshed", "Copy all of it.")
STRAY_TARGET = Diagnosis(
    "the target does not follow the online network",
    "Keep the target out of the optimizer, and make the two factors of an average sum to 1.",
)
SWAPPED_POLYAK = Diagnosis(
    "Polyak's two factors are swapped", "Give the online weights the small one."
)
DUELING_AXIS = Diagnosis(
    "dueling advantages are not centred over the actions",
    "Subtract `A.mean(dim=-1, keepdim=True)`, so that no row depends on the rest of its batch.",
)
WORST_ACTION = Diagnosis(
    "the agent plays its worst action", "Play the action with the highest Q-value."
)
NO_EXPLORATION = Diagnosis(
    "the agent never explores",
    "Check epsilon's schedule, and the direction of the comparison with it.",
)
FROZEN_BUFFER = Diagnosis(
    "new steps never reach an update",
    "Draw from all that the buffer holds, and overwrite its oldest step when it is full.",
)
INVERTED_PRIORITIES = Diagnosis(
    "small errors are preferred", "Make the priority grow with the size of the TD error."
)
IGNORED_PRIORITIES = Diagnosis(
    "sampling ignores the priorities",
    "Draw with the probabilities that the weights are computed from.",
)
STRAY_PRIORITIES = Diagnosis(
    "priorities do not follow the errors",
    "Write each new priority to the place in the buffer that its row was drawn from.",
)
_WEIGHTS = "Multiply each row's loss by its own (N x P)^-beta before the mean, in the same shape."
IDLE_WEIGHTS = Diagnosis("importance weights have no effect", _WEIGHTS)
INVERTED_WEIGHTS = Diagnosis("importance weights are inverted", _WEIGHTS)
OVERWEIGHTED = Diagnosis(
    "importance weights undo more than the sampling did",
    "Compute them from the chance of the draw, in which the priority is raised to alpha.",
)

# The optimizer

NO_GRADIENT = Diagnosis(
    "no gradient reaches some parameters",
    "Look for a `detach` or `no_grad` after this layer, or a term that the loss leaves out.",
)
NO_STEP = Diagnosis(
    "no weight ever changes",
    "Call `zero_grad`, `backward` and `step` in this order, on this network's optimizer.",
)
NOT_OPTIMIZED = Diagnosis(
    "the optimizer leaves out some parameters",
    "Give them to the optimizer. Layers in a plain list need `nn.ModuleList`.",
)
STALE_GRADIENTS = Diagnosis(
    "gradients are not cleared",
    "Call `zero_grad()` after each step, or before each step's first `backward`.",
)
SCALED_GRADIENT_CLIP = Diagnosis(
    "the gradient is clipped while it is scaled",
    "Call `scaler.unscale_(optimizer)` before `clip_grad_norm_`.",
)
IDLE_GRADIENT_CLIP = Diagnosis(
    "the gradient clip has no effect",
    "Call `clip_grad_norm_` between `backward` and `step`, on the parameters that are trained.",
)

# Masks

FORBIDDEN_ACTION = Diagnosis(
    "forbidden actions are taken",
    "Apply this step's mask to the draw, to the greedy action, to exploration and to the warm-up.",
)
LOSS_MASK = Diagnosis(
    "the loss does not use the mask that acting used",
    "Store each mask with its observation, and make the log-probability and the entropy from one "
    "masked distribution.",
)
BOOTSTRAP_MASK = Diagnosis(
    "the bootstrap does not use the next step's mask",
    "Store the next observation's mask, and set forbidden Q-values to -inf before the argmax.",
)
UNEVEN_EXPLORATION = Diagnosis(
    "exploration favours some legal actions",
    "Draw among the legal actions. Do not draw among all, and then repair the result.",
)

# Memory

OTHER_EPISODE = Diagnosis(
    "the memory carries over from another episode",
    "Empty the state just before each episode's first observation, in acting and in learning. If "
    "the env spends a step on its reset, that is one step after the ending.",
)
OTHER_ENV = Diagnosis(
    "the memory holds another env's steps",
    "Index the states as you index the sequences, and check which axis the layer takes for time.",
)
OUT_OF_ORDER = Diagnosis(
    "the memory holds its episode out of order",
    "Start a sequence from the state before its first observation, and keep its steps in order. "
    "The next observation goes with the state after this one.",
)
MIXED_STATE = Diagnosis(
    "the parts of a state do not belong together",
    "Store, restore and empty h and c together, in the same order, for every layer.",
)
OTHER_LAYER = Diagnosis(
    "a memory is given another layer's state", "Keep a state for each recurrent layer."
)
STRAY_STATE = Diagnosis(
    "stored states come from weights that are never refreshed",
    "Send the actor the weights of every recurrent layer, the critic's included.",
)
FORGETS = Diagnosis(
    "the memory is emptied within an episode",
    "Pass each step's state on to the next, and empty only the state of an env that starts anew.",
)
BURN_IN_LOST = Diagnosis(
    "the state from a burn-in is dropped",
    "Start the trained rows from the burn-in's last state, also where an episode began within it.",
)
FORGETFUL_BOOTSTRAP = Diagnosis(
    "the bootstrap is valued without the memory",
    "Value the next observation with the state that this step left, before any reset empties it.",
)
TRAINED_PADDING = Diagnosis(
    "padding is trained on", "Leave padded rows out of every term of the loss, and of its mean."
)
TRAINED_BURN_IN = Diagnosis(
    "burn-in rows are trained on", "Use the burn-in for its final state, and drop its outputs."
)

# V-trace

_VTRACE = "Store the actor's log-probability. Then w is exp(the learner's - the stored one)."
NO_VTRACE = Diagnosis("the actors' lag is not corrected", _VTRACE)
INVERTED_VTRACE = Diagnosis("V-trace's weights are upside down", _VTRACE)
OTHER_WEIGHTS = Diagnosis("V-trace's weights are not against the policy that acted", _VTRACE)
PARTIAL_VTRACE = Diagnosis(
    "one of V-trace's weights is missing",
    "Weigh the TD error and the advantage by rho, and the later steps by c.",
)
SHIFTED_TRACE = Diagnosis(
    "V-trace's traces are off by one step", "Weigh all that follows a step by that step's own c."
)
UNCLIPPED_VTRACE = Diagnosis(
    "V-trace's weights have no upper limit",
    "Take the smaller of w and its limit. A product of large weights has no bound.",
)
NO_TARGET_POLICY = Diagnosis(
    "APPO has no target network",
    "Keep a copy of the policy that is refreshed now and then, and centre the ratio on it.",
)

# Several learners

LEARNERS_START_APART = Diagnosis(
    "the learners start from different weights", "Broadcast one learner's weights before training."
)
LEARNERS_DRIFT = Diagnosis(
    "the learners' weights drift apart",
    "Reduce every gradient over all learners before the clip and the step, with one learning rate.",
)
COPIES_DRIFT = Diagnosis(
    "the learners' target networks differ",
    "Copy the target after the broadcast, and refresh it on every learner at the same update.",
)
SAME_BATCH = Diagnosis("the learners train on the same rows", "Give each learner its own share.")
SAME_SEEDS = Diagnosis(
    "the learners' envs share their seeds",
    "A vector env adds each copy's index to its seed. Give a learner `seed + rank * num_envs`.",
)
UNEQUAL_ROWS = Diagnosis(
    "a row's weight depends on its learner",
    "Reduce the sums of the losses and the counts of the rows, and divide only then.",
)
