"""The last release, built from git history, for tests that compare this checkout with it."""

import io
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED_COMMIT = "e2500cc"


def is_in_history():
    found = subprocess.run(
        ["git", "cat-file", "-e", f"{RELEASED_COMMIT}^{{commit}}"], cwd=ROOT, capture_output=True
    )
    return found.returncode == 0


def install_release(folder):
    """Return a Python that imports the released stoker, and all else from this environment."""
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder / "source", filter="data")
    python, packages = environment_without_stoker(folder / "venv")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", packages, folder / "source"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return python


def environment_without_stoker(folder):
    """Its Python, and its folder of packages. It finds this environment's other packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # A folder in a .pth file is searched last, and its own .pth files are not run.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python", packages
