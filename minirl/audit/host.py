"""The script that stands for an audited function: `python -P host.py`."""

import os
import pickle
import sys

if __name__ == "__main__":
    with open(os.path.join(os.environ["TMPDIR"], "attachment"), "rb") as file:
        sys.path[:] = pickle.load(file)  # the caller's, which the function may need to be found
        train, make_env = pickle.load(file)
    train(make_env)
