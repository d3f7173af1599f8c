"""Warnings that come once, and point at the user's line."""

from __future__ import annotations

import warnings

from ..errors import PlanWarning
from ..frames import users_frame


class Warner:
    def __init__(self) -> None:
        self._topics: set[str] = set()

    def has_warned_of(self, topic: str) -> bool:
        return topic in self._topics

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warnings.warn(message, PlanWarning, stacklevel=users_frame()[1])
