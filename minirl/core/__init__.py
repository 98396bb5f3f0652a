"""The mathematics that the algorithms share: batches, networks, statistics, gradient steps."""
