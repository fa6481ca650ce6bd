"""Run this tree's programs on the released library, which is taken from the git history.

    python -m tests.released.release tests.released.frames

That is how the records in `v1/` were written. Such a program can use only what the release had.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

COMMIT = "51275fe"
ROOT = Path(__file__).parents[2]


class MissingHistoryError(Exception):
    pass


def extract(folder, commit=COMMIT):
    """Put the package `runtime` of a commit, and nothing else, in `folder`."""
    try:
        command = ["git", "archive", commit, "runtime"]
        archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise MissingHistoryError(
            f"git cannot give commit {commit}. This needs a clone with its whole history."
        ) from error
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def python(library, module, *arguments):
    """Give `subprocess` the arguments to run `module` with the `runtime` that is in `library`."""
    return {
        # Without -P, the working folder's `runtime` would come first.
        "args": [sys.executable, "-P", "-m", module, *map(str, arguments)],
        "env": {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (library, ROOT)))},
    }


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(subprocess.call(**python(extract(folder), *sys.argv[1:])))
