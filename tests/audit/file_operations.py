"""What scripts do to files: `python file_operations.py PLACE...` does each in a folder of its own.

It compares what each leaves with what it left in a run without the audit, in `alone.json`.
"""

import json
import os
import sys
from pathlib import Path

IMPORTS = """
import io, os, pickle, shelve, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
from logging import FileHandler
from pathlib import Path
import cv2, h5py, numpy as np, pandas, pyarrow.feather, pyarrow.parquet, pygame, torch
import safetensors.numpy, safetensors.torch
"""
# In each of these, `d` is the folder and `f` is `d/file.png`.
PYTHON = [
    "open(f, 'w').write('new')",
    "open(f, 'a').write('new')",
    "open(f, 'r+').write('new')",
    "open(d + '/new', 'x').write('new')",
    "open(d + '/runs/latest', 'w').write('new')",
    "Path(f).write_bytes(b'new')",
    "Path(f).touch()",
    "Path(f).unlink()",
    "Path(f).rename(d + '/new')",
    "os.write(os.open(f, os.O_WRONLY), b'new')",
    "os.truncate(f, 1)",
    "os.chmod(f, 0o600)",
    "os.replace(d + '/runs/3.pt', f)",
    "os.rename(d + '/runs', d + '/backup')",
    "os.replace(tempfile.mkstemp()[1], f)",
    "os.replace(tempfile.mkstemp(dir=d)[1], f)",
    "os.link(f, d + '/new'); open(d + '/new', 'w').write('new')",
    "os.symlink('file.png', d + '/new'); open(d + '/new', 'w').write('new')",
    "os.makedirs(d + '/a/b')",
    "os.rmdir(d + '/empty')",
    "shutil.rmtree(d + '/runs'); os.mkdir(d + '/runs')",
    "shutil.copy2(d + '/runs/3.pt', f)",
    "shutil.copytree(d + '/runs', d + '/backup', symlinks=True)",
    "shutil.move(d + '/runs', d + '/empty')",
    "zipfile.ZipFile(f, 'w').close()",
    "tarfile.open(f, 'w').close()",
    "pickle.dump(1, open(f, 'wb'))",
    "shelve.open(d + '/shelf').close()",
    "FileHandler(f, 'w').close()",
    "np.savetxt(f, [1])",
    "np.memmap(f, 'u1', 'r+').fill(7)",
    "np.ones(2).tofile(f)",
    "pandas.DataFrame({'a': [1]}).to_csv(f)",
    "subprocess.run([sys.executable, '-c', f'open({f!r}, \"w\")'], check=True)",
]
NATIVE = [
    "torch.save(1, f); assert torch.load(f) == 1",
    "torch.jit.script(torch.nn.Linear(2, 2)).save(f); torch.jit.load(f)(torch.ones(2))",
    "torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), f)",
    "with torch.profiler.profile() as p: torch.ones(2)\np.export_chrome_trace(f)",
    "os.remove(f); store = torch.distributed.FileStore(f, 2); store.set('a', 'b')",
    "safetensors.torch.save_file({'a': torch.ones(1)}, f)",
    "safetensors.numpy.save_file({'a': np.ones(1)}, f)",
    "sqlite3.connect(d + '/study.db').execute('create table trials (x)')",
    "assert cv2.imwrite(f, np.zeros((8, 8), 'u1'))",
    "cv2.VideoWriter(d + '/a.avi', cv2.VideoWriter.fourcc(*'MJPG'), 5, (8, 8)).release()",
    "h5py.File(f, 'w').close()",
    "pandas.DataFrame({'a': [1]}).to_parquet(f)",
    "pyarrow.parquet.write_table(pyarrow.table({'a': [1]}), f)",
    "pyarrow.feather.write_feather(pyarrow.table({'a': [1]}), f)",
    "pygame.image.save(pygame.Surface((8, 8)), f)",
    "os.chdir(d); assert cv2.imread('runs/3.pt') is None; io.FileIO('file.png', 'w').close()",
]
SHELL = [
    "rm -rf {d}/runs",
    "rm -rf {d}/runs && mkdir {d}/runs",
    "mv {d}/runs/3.pt {f}",
    "mv {d}/runs {d}/backup",
    "cp {d}/runs/3.pt {f}",
    "mkdir {d}/new && cp {f} {d}/new",
    "echo new > {f}",
    "echo new >> {d}/runs/latest",
    "echo new | tee {f}",
    "sed -i.old s/mine/new/ {f}",
    "dd if=/dev/null of={f}",
    "ln -sf runs/3.pt {f}",
    "tar cf {f} -C {d} runs",
    "find {d}/ -name '*.pt' -delete",
    "{python} -I -c 'import os, sys; os.remove(sys.argv[1])' {f}",
    "env -u PYTHONPATH {python} -c 'import os, sys; os.remove(sys.argv[1])' {f}",
]
OPERATIONS = {"python": PYTHON, "native": NATIVE, "shell": SHELL}
MINE = b"mine, and precious"


def prepare(place):
    for kind, operations in OPERATIONS.items():
        for number in range(len(operations)):
            folder = place / f"{kind}{number}"
            (folder / "runs").mkdir(parents=True)
            (folder / "empty").mkdir()
            for name in "file.png", "runs/3.pt":
                (folder / name).write_bytes(MINE + name.encode())
            (folder / "runs" / "latest").symlink_to("3.pt")


def look(folder):
    """Some formats hold the time, so a new content is known only as new."""
    paths = sorted(Path(folder).rglob("*"))
    contents = [path.read_bytes() if path.is_file() else b"" for path in paths]
    return [
        f"{path.relative_to(folder)} {path.lstat().st_mode} {content * content.startswith(MINE)}"
        for path, content in zip(paths, contents, strict=True)
    ]


def perform(kind, operation, d, modules):
    here, f = os.getcwd(), f"{d}/file.png"
    try:
        if kind != "shell":
            exec(operation, modules | {"d": d, "f": f})
        elif os.system(f"({operation.format(d=d, f=f, python=sys.executable)}) > /dev/null 2>&1"):
            return "refused"
    except PermissionError:
        return "refused"
    finally:
        os.chdir(here)
    return look(d)


def main(*places):
    modules = {}
    exec(IMPORTS, modules)
    results = [
        {
            f"{kind}{number}": perform(kind, operation, f"{place}/{kind}{number}", modules)
            for kind, operations in OPERATIONS.items()
            for number, operation in enumerate(operations)
        }
        for place in places
    ]
    if not os.path.exists("alone.json"):
        Path("alone.json").write_text(json.dumps(results[0]))
    alone = json.loads(Path("alone.json").read_text())
    assert "refused" not in alone.values()
    for index, found in enumerate(results):
        refused = {name.rstrip("0123456789") for name in found if found[name] == "refused"}
        differing = [name for name in found if found[name] not in ("refused", alone[name])]
        print(f"place {index}: refused {sorted(refused)}, differing {differing}")


if __name__ == "__main__":
    main(*sys.argv[1:])
