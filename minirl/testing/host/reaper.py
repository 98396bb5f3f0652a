"""Ends every process that carries a mark, once its own stdin closes: `python reaper.py MARK`.

So nothing is left training, whether the adapter's host dies or pytest does. A process inherits the
mark with its environment variables, and keeps it when its parent is gone.
"""

import signal
import sys
from contextlib import suppress

import psutil

VARIABLE = "MINIRL_HOST"


def end_all(mark: str) -> None:
    marked = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(VARIABLE) == mark:
                marked += [process, *process.children(recursive=True)]
    for process in marked:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # which may be sent to a whole group
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    end_all(sys.argv[1])
