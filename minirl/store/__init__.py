"""The files of a run: checkpoints, settings and metrics."""
