"""What the pytest files in nightly/ are built on: the jobs, running one, and the report."""
