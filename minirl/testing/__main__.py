"""`python -m minirl.testing` is `minirl check`."""

import sys

from minirl.testing.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
