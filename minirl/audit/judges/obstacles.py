"""What can keep a rule from being read, and what the user can do about each."""

from minirl.rules import Fault

NO_PAPER = Fault(
    "what it trains is neither a distribution over the env's actions, nor values of them",
    "If it is a policy, give its outputs to one of torch.distributions, or to a softmax.",
)
HANDWRITTEN_GAUSSIAN = Fault(
    "its Gaussian is written by hand, in a form that the audit cannot follow",
    "Use torch's `Normal` for the draw and for its log-probability.",
)

UNLIKE_LEARNERS = Fault(
    "its processes train different algorithms or networks", "Audit one of them at a time."
)
NO_HEAD = Fault(
    "no loss was seen to come from a network's last linear layer",
    "Networks must begin and end with torch's linear or convolutional layers.",
)
UNNAMED_ROWS = Fault(
    "the rows that the network learns from could not be matched to the env's observations",
    "Switch off whatever changes an observation's numbers other than by a scale and a shift. If "
    "nothing does, check that each observation and the next one are prepared alike.",
)
SKIPPED_FRAMES = Fault(
    "the script repeats each action, so its steps are not the env's",
    "Skip frames in a gym wrapper, or not at all.",
)
RECURRING_STEPS = Fault(
    "the env has so few observations that the rows of a shuffled batch cannot be told apart",
    "Run the script on an env whose observation is a Box, or on one unshuffled batch a rollout.",
)

UNTRIED_ROWS = Fault(
    "no gradient leads from a batch's outputs back to its first layer",
    "To have it read, let the first layer learn.",
)
LOST_TRAIL = Fault(
    "the operations from the network's outputs to the loss could not be followed",
    "Compute the loss with torch's own operations, outside TorchScript.",
)
STILL_RANDOM = Fault(
    "no more actions were greedy than chance would give, in all the steps that were read",
    "Unless its exploration is meant to fall later, that is a bug. Start it lower for the audit.",
)
COUNTED_LIMIT = Fault(
    "the script may count its steps up to the env's limit of {}, and no episode that long was read",
    "Let it train for a few such episodes more, and raise --max-seconds if that ended it.",
)
MOVING_UNITS = Fault(
    "the old values are in the units of a normaliser that has moved since",
    "To have it read, switch the value normaliser off.",
)
FLAT_LOSS = Fault(
    "the value loss has no second derivative, so it shows no target",
    "Use a squared or a Huber loss, or state yours as the `value_loss` of a --paper.",
)
IDLE_CRITIC = Fault("the critic gets no gradient", "Add the value loss to the loss.")
UNKNOWN_SQUASH = Fault(
    "the action that the critic reads is no scale and shift of the policy's output, or of its tanh",
    "Apply tanh straight to the last layer or to the sample, and give the env's Box finite bounds.",
)
MIXED_DEVIATION = Fault(
    "the deviation's gradient could not be split into the policy's part and the entropy's",
    "Fix the other findings first. Make the deviation the exponential of one parameter.",
)
ONE_UPDATE = Fault(
    "each rollout gets one update, so no ratio ever leaves 1",
    "Run the script with more than one epoch.",
)
PUPPETS_LAG = Fault(
    "the loss clips no ratio, so the audit itself made the actor lag, as it does for V-trace",
    "To have it read, run the script with PPO's clip.",
)
PUPPETS_NAN = Fault(
    "the weights turned to NaN on the audit's own answers, which are wider than a young network's",
    "A trained one may get there too. Look for a logarithm or an `atanh` without a bound.",
)
MOVED_BEFORE = Fault(
    "other weights moved before the policy's first update, or that update had no named row",
    "To have it read, update the policy first, and switch off any observation normaliser.",
)
NO_OPTIMIZER = Fault(
    "no step of a torch optimizer was seen", "Use one of `torch.optim`, and call its `step`."
)
OWN_UNSCALING = Fault(
    "the clip comes before `unscale_`, and the script may allow for the scale itself",
    "Unless it does, that is a bug. Call `scaler.unscale_(optimizer)` before the clip.",
)
ROUNDED_RATIOS = Fault(
    "the first ratios differ from 1 by no more than a GPU's TF32 would make them",
    "Audit the script on the CPU, with TF32 switched off.",
)
UNLIKE_NETWORKS = Fault(
    "the online and the target network have different layers", "Make one a copy of the other."
)
WEIGHTED_ROWS = Fault(
    "rows have weights of their own, or the applied gradient is no plain mix of the learners'",
    "To have it read, switch off importance weights and gradient accumulation.",
)

# The diagnoses that go with these fixes name a layer or a paper.
OTHER_KIND = (
    "Start the paper from the nearest of minirl's. A Q-learner's loss may hold only the value of "
    "the action that was taken."
)
OWN_MEMORY = "Use torch's LSTM or GRU, or their cells. For other memories, use `minirl check`."
CHANGED_STATE = "Store states in float32, and change them only by setting them to zero."
