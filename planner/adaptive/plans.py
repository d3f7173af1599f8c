"""All plans of one function, over every kind of call."""

from collections.abc import Hashable, Iterable, Iterator

from .plan_cache import CachedPlan, PlanCache
from .signature import Signature

MOST_PLANS = 48


class Plans:
    def __init__(self) -> None:
        self._caches: dict[Hashable, PlanCache] = {}
        self._used: dict[CachedPlan, None] = {}
        """With the one that has been idle for longest first."""

    def __iter__(self) -> Iterator[CachedPlan]:
        return iter(self._used)

    def cache_for(self, call: Signature) -> PlanCache:
        return self._caches.get(call.kind) or PlanCache(call)

    def add(self, cache: PlanCache, entry: CachedPlan) -> None:
        cache.add(entry)
        self._caches[entry.call.kind], self._used[entry] = cache, None
        self.discard(list(self._used)[:-MOST_PLANS])

    def use(self, entry: CachedPlan) -> None:
        self._used[entry] = self._used.pop(entry)

    def discard(self, entries: Iterable[CachedPlan]) -> None:
        for entry in [entry for entry in entries if entry in self._used]:
            del self._used[entry]
            (cache := self._caches[entry.call.kind]).entries.remove(entry)
            if not cache.entries:
                del self._caches[entry.call.kind]
