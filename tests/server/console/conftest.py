import pytest


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # Playwright runs on no other.
