import pytest

from runtime.testing.conformance import StorageConformance


class TestMemory(StorageConformance):
    @pytest.fixture
    def storage_url(self):
        return "memory://"


class TestDatabase(StorageConformance):
    @pytest.fixture
    def storage_url(self, database):
        return database
