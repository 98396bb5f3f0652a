"""Runs an adapter in a process of its own, so that it can crash or hang alone."""
