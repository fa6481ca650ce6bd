import pytest

from tests.adapters.kits import adapted  # noqa: F401


@pytest.fixture
def anyio_backend():
    """The frameworks need asyncio."""
    return "asyncio"
