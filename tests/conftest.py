import os

import torch
from hypothesis import settings

# Tests run side by side, so each process, and each process that it starts, keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
