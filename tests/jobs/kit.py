from runtime import StorageError
from tests.kit import FlakyStorage


class LeaseStorage(FlakyStorage):
    def __init__(self, failing_releases=0, lost_takes=0):
        super().__init__()
        self.failing_releases = failing_releases
        self.lost_takes = lost_takes

    def _reach(self):
        if self.down:
            raise StorageError("The database is down.")

    async def take_lease(self, name, process, tick=None):
        self._reach()
        taken = await super().take_lease(name, process, tick)
        if self.lost_takes:
            self.lost_takes -= 1
            raise StorageError("The answer was lost.")
        return taken

    async def release_lease(self, name, process):
        self._reach()
        if self.failing_releases:
            self.failing_releases -= 1
            raise StorageError("The release failed.")
        await super().release_lease(name, process)

    async def last_tick(self, name):
        self._reach()
        return await super().last_tick(name)
