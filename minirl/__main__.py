"""`python -m minirl`, which is what torchrun's `-m minirl` runs."""

import sys

from minirl.cli import main

sys.exit(main())
