"""The audit: run a torch RL script, unedited, and read what it computes from its gradients.

Data flows one way. `recorder/` runs inside the script and sends records, `table/` arranges them,
`judges/` turn the table into findings, and `report` turns those into causes and an exit code.
"""
