"""Drives a scheduler through time with no event loop."""

from heapq import heappop, heappush
from itertools import count
from math import inf

from runtime.scheduler.backlog import RequestState
from runtime.scheduler.scheduler import Scheduler
from runtime.values.limits import Limits
from runtime.values.model import Endpoint

A, B = Endpoint("http://a", "m"), Endpoint("http://b", "m")


class Simulation:
    def __init__(self, slots, **limits):
        self.scheduler = Scheduler(Limits(max_concurrency=slots, **limits))
        self.now = 0.0
        self.started = []
        self._plans = {}
        self._ends = []
        self._serial = count()

    def ask(self, tenant, length=1.0, *, user="u", times=1, then=None, used=None, **options):
        for _ in range(times):
            request = self.scheduler.ask(self.now, tenant, user, **options)
            self._plans[request] = length, then, used
            if request.state is RequestState.RUNNING:
                self._begin(request)
            self._grant()
        return request

    def cancel(self, request):
        self.scheduler.end(request, self.now)
        self._grant()

    def run(self, until=inf):
        while True:
            end = self._ends[0][0] if self._ends else inf
            at = min(end, self.scheduler.wake_at())
            if at == inf or at > until:
                break
            self.now = max(self.now, at)
            if at == end:
                self._finish(heappop(self._ends)[2])
            else:
                self._grant()
        if until < inf:
            self.now = until

    def starts(self, tenant):
        return [request.started_at for request in self.started if request.tenant.key == tenant]

    def _finish(self, request):
        _, then, used = self._plans.pop(request)
        if used is not None:
            self.scheduler.used(request, used, self.now)
        self.scheduler.end(request, self.now, succeeded=True)
        self._grant()
        if then:
            then()

    def _grant(self):
        while request := self.scheduler.grant(self.now):
            self._begin(request)

    def _begin(self, request):
        self.started.append(request)
        heappush(self._ends, (self.now + self._plans[request][0], next(self._serial), request))
