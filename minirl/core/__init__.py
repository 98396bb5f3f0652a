"""The plumbing that the algorithms share: what no paper discusses."""
