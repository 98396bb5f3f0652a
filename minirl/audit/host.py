"""The script that stands for an audited function: `python -P host.py FILE`."""

import pickle
import sys

if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file:
        sys.path[:] = pickle.load(file)  # the caller's, which the function may need to be found
        train, make_env = pickle.load(file)
    train(make_env)
