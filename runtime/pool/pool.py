"""The TaskPool: runs stateless work in slots."""

from runtime.pool.dispatcher import Dispatcher
from runtime.pool.statistics import PoolStatistics


class TaskPool:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.call_model = dispatcher.call_model

    def statistics(self) -> PoolStatistics:
        return self._dispatcher.slots.statistics()
