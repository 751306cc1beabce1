"""A measuring process for each server that TVM's tracker has under a key. Servers may come and go."""

import functools
import logging
import socket
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import tvm.rpc

from tvm_cutlass_eval.backends.metaschedule.jobs import Interrupted, Job, JobRunner, collect_any
from tvm_cutlass_eval.backends.metaschedule.remote.server import GpuFailure
from tvm_cutlass_eval.backends.metaschedule.values import Tracker
from tvm_cutlass_eval.errors import BuildError, Error, InputError, MissingRequirement, describe
from tvm_cutlass_eval.target import Target

MEASURER = f"{__package__}.measurer"
# A server is given back this often, so that the tracker's other users get their turn.
LEASE_SECONDS = 60.0
PATIENCE_SECONDS = 120.0  # with no server at all
_GRACE_SECONDS = 60.0  # past its lease, a server ends a session itself
_HANDSHAKE_SECONDS = 3.0
_RECOUNT_SECONDS = 10.0
_TRACKER_SECONDS = 5.0

_log = logging.getLogger(__name__)


@dataclass
class _Seat:
    runner: JobRunner
    connected_at: float | None = None


class RemoteMeasurers:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._seats: list[_Seat] = []
        self._target: Target | None = None
        self._counted_at = self._served_at = time.monotonic()
        self._servers = count_servers(tracker)

    @property
    def runners(self) -> list[JobRunner]:
        return [seat.runner for seat in self._seats]

    @property
    def is_measuring(self) -> bool:
        return any(runner.job and runner.job.function == "measure" for runner in self.runners)

    @property
    def target(self) -> Target:
        """Waits for the first server."""
        while self._target is None:
            self.feed(deque())
            collect_any(self.runners)
        return self._target

    def feed(self, jobs: deque[Job]) -> None:
        now = time.monotonic()
        self._follow_tracker(now)
        for seat in self._seats:
            if not seat.runner.is_idle:
                continue
            if seat.connected_at is None or now > seat.connected_at + LEASE_SECONDS:
                seat.connected_at = None
                arguments = (*self._tracker, LEASE_SECONDS + _GRACE_SECONDS)
                seat.runner.submit(Job("connect", arguments, functools.partial(self._connected, seat)))
            elif jobs:
                job = jobs.popleft()
                seat.runner.submit(replace(job, done=functools.partial(self._measured, seat, job, jobs)))

    def close(self) -> None:
        """Lets each session end in good order, since TVM's server stops for good after one that breaks."""
        try:
            # A seat may be about to get a server. Those that still wait go first, or they would get the next.
            deadline = time.monotonic() + _HANDSHAKE_SECONDS
            while self._awaits_a_server() and time.monotonic() < deadline:
                collect_any(self.runners)
            for seat in sorted(self._seats, key=lambda seat: seat.connected_at is not None):
                if seat.connected_at is None:
                    seat.runner.worker.kill()
                else:
                    seat.runner.finish(Job("disconnect", (), lambda _: None), _TRACKER_SECONDS)
        finally:
            for runner in self.runners:
                runner.close()

    def _awaits_a_server(self) -> bool:
        held = sum(seat.connected_at is not None for seat in self._seats)
        return held < self._servers and any(
            each.job and each.job.function == "connect" for each in self.runners
        )

    def _follow_tracker(self, now: float) -> None:
        if now > self._counted_at + _RECOUNT_SECONDS:
            self._counted_at = now
            try:
                self._servers = count_servers(self._tracker)
            except Error as error:
                _log.debug("%s", error)
        self._seats += [_Seat(JobRunner(MEASURER)) for _ in range(self._servers - len(self._seats))]
        if any(seat.connected_at is not None for seat in self._seats):
            self._served_at = now
        elif now > self._served_at + PATIENCE_SECONDS:
            raise BuildError(
                f"no server of {self._tracker.key!r} has been free for {PATIENCE_SECONDS:g} s. "
                "The finished trials are kept, and the same command resumes."
            )

    def _connected(self, seat: _Seat, result: Target | Error) -> None:
        if isinstance(result, Interrupted):
            return
        if isinstance(result, Error):
            raise result
        seat.connected_at, self._target = time.monotonic(), self._target or result
        if result != self._target:
            raise InputError(
                f"the servers of {self._tracker.key!r} differ ({self._target.gpu}, {result.gpu}); "
                "give each kind of GPU a key of its own"
            )

    def _measured(self, seat: _Seat, job: Job, jobs: deque[Job], result: Any) -> None:
        """A candidate whose server was lost gets one more try, since the fault may not be its own."""
        if isinstance(result, Interrupted | GpuFailure):
            seat.connected_at = None
        if isinstance(result, Interrupted) and not job.is_retry:
            _log.warning("a trial goes to another server, because %s", result)
            jobs.appendleft(replace(job, is_retry=True))
        else:
            job.done(result)


def count_servers(tracker: Tracker) -> int:
    """At least one."""
    place = f"{tracker.host}:{tracker.port}"
    default = socket.getdefaulttimeout()
    try:
        # TVM would try for a minute, and then wait for an answer without end.
        socket.setdefaulttimeout(_TRACKER_SECONDS)
        socket.create_connection((tracker.host, tracker.port)).close()
        servers = tvm.rpc.connect_tracker(tracker.host, tracker.port).summary()["server_info"]
    except (OSError, RuntimeError, UnicodeError) as error:
        raise MissingRequirement(
            f"no RPC tracker answers at {place} ({describe(error)}); see `python -m tvm.exec.rpc_tracker`"
        ) from None
    finally:
        socket.setdefaulttimeout(default)
    keys = [server["key"].removeprefix("server:") for server in servers]
    if tracker.key not in keys:
        others = ", ".join(map(repr, dict.fromkeys(keys))) or "none"
        raise MissingRequirement(f"the tracker at {place} has no server of {tracker.key!r}; it has {others}")
    return keys.count(tracker.key)
