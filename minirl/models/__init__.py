"""A user's whole model in place of the built-in network, and the dry run of their modules."""
