"""`python landlocked.py SCRATCH COMMAND...` becomes the command, which can write nowhere else."""

import os
import signal
import sys

from landlock import FSAccess, Ruleset


def main(scratch: str, *command: str) -> None:
    # Before Linux 6.2, Landlock cannot stop a truncation. Naming that right makes it fail there.
    reading = FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE | FSAccess.IOCTL_DEV
    rules = Ruleset((FSAccess.all() | FSAccess.TRUNCATE) & ~reading)
    rules.allow(scratch, "/dev", "/proc")  # CUDA names its threads in /proc
    rules.apply()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores, and a shell must not
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
