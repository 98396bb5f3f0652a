"""The calls behind `minirl.train`, `resume`, `evaluate`, `load` and `OneSeat`."""
