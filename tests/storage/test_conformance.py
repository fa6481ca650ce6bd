import pytest

from runtime.testing.conformance import StorageConformance
from tests import databases


class TestMemory(StorageConformance):
    @pytest.fixture
    def storage_url(self):
        return "memory://"


class TestDatabase(StorageConformance):
    @pytest.fixture
    def storage_url(self, database):
        return database


class TestVariant(StorageConformance):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"  # Their drivers run on threads, which TestDatabase tries on every loop.

    @pytest.fixture(params=databases.VARIANTS)
    def storage_url(self, request, server_of):
        return server_of(request.param).new_database()
