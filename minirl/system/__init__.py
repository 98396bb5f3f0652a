"""The machine: its processes, its memory, and the user's code on it."""
