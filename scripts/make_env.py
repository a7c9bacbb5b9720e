"""Makes a virtual environment on the newest Python that the requirements install on.

Usage: make_env.py FOLDER [--python 3.11] ARGUMENTS FOR `uv pip install`

It needs only the standard library of Python 3.8 or later.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (3, 11)
TOOLS = Path(__file__).parent.parent / ".tools"
PROBE = (
    "import platform, sys; "
    "print(platform.python_implementation(), sys.version_info[3], *sys.version_info[:3])"
)


def find_pythons() -> list[tuple[tuple[int, ...], Path]]:
    """Returns the released CPythons on the PATH and in pyenv, the newest first."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    paths = list(pyenv.glob("versions/*/bin/python3"))
    for folder in os.get_exec_path():
        paths += [
            p for p in Path(folder).glob("python3*") if re.fullmatch(r"python3[.\d]*", p.name)
        ]
    found: dict[tuple[int, ...], Path] = {}
    for path in paths:
        try:
            probe = subprocess.run([path, "-c", PROBE], capture_output=True, text=True, timeout=20)
        except (OSError, subprocess.TimeoutExpired):
            continue
        if probe.stdout.startswith("CPython final"):
            found.setdefault(tuple(map(int, probe.stdout.split()[2:])), path)
    return sorted(((v, path) for v, path in found.items() if v >= OLDEST), reverse=True)


def get_uv(pythons: list[Path]) -> str:
    installed = shutil.which("uv") or shutil.which("uv", path=str(TOOLS / "bin"))
    if installed:
        return installed
    for python in pythons:
        steps = [python, "-m", "venv", "--clear", TOOLS], [TOOLS / "bin/pip", "install", "-q", "uv"]
        if all(subprocess.run(list(map(str, step))).returncode == 0 for step in steps):
            return str(TOOLS / "bin/uv")
    sys.exit("error: could not install uv; install it, or Python's venv module, and try again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--python", help="one minor version, such as 3.11")
    options, requirements = parser.parse_known_args()

    pythons = find_pythons()
    uv = get_uv([path for _, path in pythons] + [Path(sys.executable)])
    # Given a bare version, uv finds or downloads that Python itself.
    candidates = [
        str(path) for version, path in pythons if options.python in (None, f"3.{version[1]}")
    ] or [options.python or "3.12"]
    for python in candidates:
        print(f"installing into {options.folder} with {python}", flush=True)
        create = [uv, "venv", "-q", "--clear", "--no-project", "--python", python, options.folder]
        install = [uv, "pip", "install", "-q", "--python", options.folder]
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):  # Each start would compile each import.
            install.append("--compile-bytecode")
        if all(subprocess.run(step).returncode == 0 for step in (create, install + requirements)):
            Path(options.folder, ".installed").touch()
            return
    sys.exit("error: the requirements did not install on any Python from 3.11 up; see above")


if __name__ == "__main__":
    main()
