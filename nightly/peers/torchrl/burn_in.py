"""With a burn-in of 2, which steps of an episode are left for the loss?"""

import torch
from tensordict import TensorDict
from torchrl.envs import BurnInTransform
from torchrl.modules import GRUModule

steps = torch.arange(6)
columns = {"step": steps, "observation": torch.zeros(6, 1), "is_init": (steps == 0)[:, None]}
episode = TensorDict(columns | {"recurrent_state": torch.zeros(6, 1, 1)}, [6])
gru = GRUModule(1, 1, in_key="observation", out_key="features", default_recurrent_mode=True)
slices = torch.stack([episode[start : start + 4] for start in range(3)])  # all that there are
trained = BurnInTransform([gru], burn_in=2)(slices)["step"]
print("expected steps [0, 1, 2, 3, 4, 5], got", trained.unique().tolist())
