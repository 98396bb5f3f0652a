"""Pure functions from the recorded table to findings. `algorithms.judge` calls them all."""
