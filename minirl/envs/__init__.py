"""Every kind of environment, presented as one stream of rows (see `minirl.core.batch`)."""
