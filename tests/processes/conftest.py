import pytest

from tests.processes.resume_worker import Journal, processes_on


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def start_process(database, journal):
    """Starts a process of `resume_worker`, and waits until its runtime is open."""
    with processes_on(database, journal) as start:
        yield start
