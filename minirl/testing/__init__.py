"""The kit of the conformance suite."""
