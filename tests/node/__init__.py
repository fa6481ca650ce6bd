"""The Node packages that tests run against."""

import os
import shutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def require(package):
    """Return the package's folder. Without it or Node, skip the test, or fail it in CI."""
    folder = FOLDER / "node_modules" / package
    if not (shutil.which("node") and folder.exists()):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("Needs Node, and: npm install --prefix tests/node --no-package-lock")
    return folder
