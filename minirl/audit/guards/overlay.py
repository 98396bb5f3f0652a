"""In a mount namespace of its own: `python overlay.py SCRATCH COMMAND...`.

It lays a copy-on-write overlay on every folder that can take one, makes the rest of the disk
read-only, and then becomes the command. Only the scratch folder stays as it is.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

KERNEL = (Path("/dev"), Path("/proc"), Path("/sys"))
SOCKETS = Path("/run")  # they cannot be reached through an overlay
SHARED_MEMORY = Path("/dev/shm")


def mount(*words: str | Path) -> bool:
    return (
        subprocess.run(["mount", "--no-canonicalize", *words], capture_output=True).returncode == 0
    )


def is_writable(path: Path) -> bool:
    return os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY


def coverable(folder: Path, mounts: Collection[Path]) -> Iterator[Path]:
    """The largest folders with no mount below them, which an overlay would hide."""
    if folder in (*KERNEL, SOCKETS) or not os.access(folder, os.R_OK | os.X_OK):
        return
    if any(folder in point.parents for point in mounts):
        for child in folder.iterdir():
            if os.path.isdir(child) and not child.is_symlink():
                yield from coverable(child, mounts)
    elif is_writable(folder):
        yield folder


def cover(folder: Path, layers: str, own_folders: Collection[Path]) -> bool:
    """The layers have relative names, which need no quoting and which no overlay hides."""
    layer = Path(layers, Path(tempfile.mkdtemp(dir=layers)).name)
    upper, work, lower = layer / "upper", layer / "work", layer / "lower"
    upper.mkdir()
    work.mkdir()
    lower.symlink_to(folder)
    for own in own_folders:  # in a user namespace, the kernel cannot copy a parent that is root's
        if own.is_relative_to(folder):
            (upper / own.relative_to(folder)).mkdir(parents=True, exist_ok=True)
    shutil.copymode(folder, upper)
    options = f"userxattr,lowerdir={lower},upperdir={upper},workdir={work}"
    return mount("-t", "overlay", "-o", options, "overlay", folder)


def main(scratch: str, *command: str) -> None:
    here, home = Path.cwd(), Path.home().resolve()
    mounts = {Path(part.mountpoint) for part in psutil.disk_partitions(all=True)}
    if 65534 in (here.stat().st_uid, here.stat().st_gid):  # how the namespace shows a stranger
        sys.exit("the working folder belongs to another user or group")
    os.chdir(tempfile.mkdtemp(dir=scratch))
    os.mkdir("disk")
    os.mkdir("memory")
    mount("-t", "tmpfs", "tmpfs", "memory")
    layers = dict.fromkeys(coverable(Path("/"), mounts), "disk") | {SHARED_MEMORY: "memory"}
    covered = {folder for folder in layers if cover(folder, layers[folder], [here, home])}
    if covered.isdisjoint([here, *here.parents]) or SHARED_MEMORY not in covered:
        sys.exit("no overlay can be laid on the working folder")
    if not mount("--bind", "..", scratch):
        sys.exit("the scratch folder cannot be shared")

    exposed = [point for point in mounts - covered if not any(map(point.is_relative_to, KERNEL))]
    for point in filter(is_writable, exposed):
        if not mount("-o", "remount,bind,ro", point):
            sys.exit(f"{point} cannot be made read-only")
    os.chdir(here)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores, and a shell must not
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
