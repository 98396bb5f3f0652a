"""One run from start to end: its envs, actors and learners, and the work between updates."""
