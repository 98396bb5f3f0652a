"""Every rule on every case, for the adapter that `--adapter` names. The probes lie beside this."""

from minirl.testing import plugin

test_check = plugin.check_tests(**plugin.given)
