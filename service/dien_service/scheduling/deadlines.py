"""Timeouts for many tasks on one timer, where `asyncio.timeout` would create and cancel a timer per block."""

import asyncio
from math import inf
from time import perf_counter
from typing import Any

_TIMER_TOLERANCE = 0.0005  # timers have millisecond resolution


class TimeoutScope:
    """A block that raises TimeoutError if it is still waiting at `deadline`, a `perf_counter` value."""

    __slots__ = "_scopes", "deadline", "task"

    def __init__(self, scopes: set["TimeoutScope"], deadline: float) -> None:
        task = asyncio.current_task()
        assert task
        self._scopes, self.task, self.deadline = scopes, task, deadline

    def __enter__(self) -> None:
        self._scopes.add(self)

    def __exit__(self, exception_type: type[BaseException] | None, *_: Any) -> None:
        if self in self._scopes:
            self._scopes.remove(self)
        elif not self.task.uncancel() and exception_type is asyncio.CancelledError:
            raise TimeoutError from None  # only this scope cancelled the task


class Deadlines:
    def __init__(self) -> None:
        self._scopes: set[TimeoutScope] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = inf

    def timeout_at(self, deadline: float) -> TimeoutScope:
        if deadline < self._timer_deadline:
            self._schedule_timer(deadline)
        return TimeoutScope(self._scopes, deadline)

    def _schedule_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(deadline - perf_counter(), self._cancel_expired)
        self._timer_deadline = deadline

    def _cancel_expired(self) -> None:
        self._timer_deadline, now = inf, perf_counter() + _TIMER_TOLERANCE
        for scope in [scope for scope in self._scopes if scope.deadline <= now]:
            self._scopes.remove(scope)
            scope.task.cancel()
        if self._scopes:
            self._schedule_timer(min(scope.deadline for scope in self._scopes))
