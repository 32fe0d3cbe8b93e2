"""Runs the one thread that changes sends and the ledger, and takes the jobs that are posted to it.

Posting takes no lock and does no I/O, so a hook, a finaliser or a signal handler may do it. Jobs
run in order. One that awaits a slow read holds up only its own queue.

gevent can replace threads and locks at any time, even after the worker has started. So nothing
here waits on a lock that was made earlier, or on a C queue: that would freeze every greenlet.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from types import CoroutineType
from typing import Any, Generic, TypeVar, TypeVarTuple

from agent_spend._base.finalisers import in_collection
from agent_spend._base.guard import attempt, in_background, log_fault

MAX_WAIT_SECONDS = 10.0
"""The longest that anyone waits. The work is still done, only later."""
T = TypeVar("T")
Args = TypeVarTuple("Args")
_Job = tuple[Callable[..., object], tuple[object, ...]]

TICK_SECONDS = 0.1
"""Jobs that nobody waits for are done this often, so that messages are read in batches."""
MAX_WAITING = 50_000
_BATCH = 1000
_LOOP_SECONDS = 0.005
_MAX_READ_THREADS = 16

_on_worker = ContextVar("agent_spend.on_worker", default=False)  # gevent changes a thread's id


class Waiter:
    """Tells one caller that the worker has done, and recorded, all the jobs ahead of it.

    A thread blocks on it, and a task on asyncio or trio awaits it.
    """

    def __init__(self) -> None:
        self.done = False
        self._wake: Callable[[], object] | None = None

    def resolve(self) -> None:
        self.done = True
        if self._wake is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._wake()

    def block(self, seconds: float) -> bool:
        lock = held_lock()
        self._wake = lock.release
        return self.done or lock.acquire(timeout=seconds)

    async def sleep(self) -> None:
        if (loop := _asyncio_loop()) is not None:
            await self._on_asyncio(loop)
        elif _in_trio():
            await self._on_trio(sys.modules["trio"])
        else:
            self.block(MAX_WAIT_SECONDS)

    async def _on_asyncio(self, loop: Any) -> None:
        future = loop.create_future()

        def finish() -> None:
            if not future.done():
                future.set_result(None)

        self._wake = lambda: loop.call_soon_threadsafe(finish)
        timer = loop.call_later(MAX_WAIT_SECONDS, finish)
        try:
            if not self.done:
                await future
        finally:
            timer.cancel()

    async def _on_trio(self, trio: Any) -> None:
        event, token = trio.Event(), trio.lowlevel.current_trio_token()
        self._wake = lambda: token.run_sync_soon(event.set)
        with trio.move_on_after(MAX_WAIT_SECONDS) as scope:
            scope.shield = True  # a cancellation here would lose the caller's result
            if not self.done:
                await event.wait()


def held_lock() -> threading.Lock:
    """Return a new lock to sleep on. Any thread can wake the sleeper by releasing it."""
    lock = threading.Lock()
    lock.acquire()
    return lock


def on_event_loop() -> bool:
    return _asyncio_loop() is not None or _in_trio()


def _asyncio_loop() -> Any:
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["asyncio"].get_running_loop()
    return None


def _in_trio() -> bool:
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["trio"].lowlevel.current_task() is not None
    return False


class JobQueue:
    """Keeps a series of jobs in order, also while one of them awaits something."""

    def __init__(self) -> None:
        self.held: deque[_Job] = deque()
        self.paused: tuple[Coroutine[Any, Any, Any], Pause[Any]] | None = None

    def failed(self) -> None:
        """Note that one of its jobs has raised an exception."""


class Pause(Generic[T]):
    """Suspends the job that awaits it. `start` is given a function that resumes the job."""

    def __init__(self, start: Callable[[Callable[[T | None], None]], None], *, slow: bool) -> None:
        self.start, self.slow = start, slow

    def __await__(self) -> Generator["Pause[T]", T | None, T | None]:
        return (yield self)


class _ReadThreads:
    """Reads session files and servers for the worker, which must never hang on one.

    An executor would refuse work at exit, which is when the last reads are made.
    """

    def __init__(self) -> None:
        self._tasks: deque[Callable[[], None]] = deque()
        self._asleep: deque[threading.Lock] = deque()
        self._threads = 0
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._asleep.pop().release()

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        try:
            self._asleep.pop().release()
        except IndexError:
            self._add_thread()

    def _add_thread(self) -> None:
        if self._threads < _MAX_READ_THREADS:
            if in_background(self._work, "agent-spend-files"):
                self._threads += 1
            else:
                self._run_tasks()

    def _run_tasks(self) -> None:
        while self._tasks:
            with suppress(IndexError):  # another thread was quicker
                self._tasks.popleft()()

    def _work(self) -> None:
        while not self._is_closed:
            self._run_tasks()
            self._asleep.append(sleep := held_lock())
            if self._tasks or self._is_closed:
                with suppress(ValueError):  # it has just been woken
                    self._asleep.remove(sleep)
            else:
                sleep.acquire()


class Worker:
    """Runs posted jobs on one thread, and lets callers wait for them."""

    def __init__(self, commit: Callable[[], None], tick: Callable[[], float | None]) -> None:
        """`commit` follows each batch. `tick` says in how many seconds it is next wanted."""
        self._commit, self._tick = commit, tick
        self._posted: deque[tuple[JobQueue, _Job]] = deque()
        self._sleep = threading.Lock()
        self._read_threads = _ReadThreads()
        self._paused: set[JobQueue] = set()
        self._reached: list[Waiter] = []
        self._overdue: Waiter | None = None
        self._is_idle = self._hurried = self._woken = self._has_no_thread = False
        self.retired = False
        """Set once it takes no more jobs, as in a forked child, which has a worker of its own."""

    def start(self) -> None:
        """Start the thread. If that is refused, as during exit, those who wait do the work."""
        self._has_no_thread = not in_background(self._work, "agent-spend")

    # For any thread

    def post(self, queue: JobQueue, job: Callable[[*Args], object], *args: *Args) -> None:
        if not self.retired:
            self._posted.append((queue, (job, args)))
            if self._is_idle or len(self._posted) == _BATCH:
                self._is_idle = False
                self.wake()

    def has_room(self, queue: JobQueue) -> bool:
        """Say whether the worker can take a message. A caller that is too fast first waits."""
        if len(self._posted) + len(queue.held) > MAX_WAITING // 2 and not self._is_behind():
            self.wait(queue)
        return len(self._posted) + len(queue.held) < MAX_WAITING

    def _waiter(self, queue: JobQueue) -> Waiter:
        waiter = Waiter()
        self.post(queue, self._reached.append, waiter)
        self.wake()
        return waiter

    def wait(self, queue: JobQueue) -> None:
        """Wait for the queue. An event loop waits briefly, and not at all for a slow worker."""
        on_loop, waiter = on_event_loop(), self._waiter(queue)
        if on_loop and self._is_behind():
            return
        if not self._block(waiter, _LOOP_SECONDS if on_loop else MAX_WAIT_SECONDS):
            self._overdue = waiter

    def wait_fully(self, queue: JobQueue, seconds: float = MAX_WAIT_SECONDS) -> bool:
        """Wait for the queue, even on an event loop. Return False if the time ran out."""
        return self._block(self._waiter(queue), seconds)

    def run(self, job: Callable[[], object], seconds: float = MAX_WAIT_SECONDS) -> None:
        """Post a job, and wait for it."""
        self.post(queue := JobQueue(), job)
        self.wait_fully(queue, seconds)

    async def wait_async(self, queue: JobQueue) -> None:
        if self._may_wait():
            await self._waiter(queue).sleep()

    def hurry(self, hurried: bool = True) -> None:
        """Make every slow read return nothing, also those under way."""
        self._hurried = hurried
        self.wake()

    def retire(self) -> None:
        self.retired = True
        self._read_threads.close()
        self.wake()

    def wake(self) -> None:
        self._woken = True
        with suppress(RuntimeError):  # it is awake
            self._sleep.release()

    def _is_behind(self) -> bool:
        return self._overdue is not None and not self._overdue.done

    def _may_wait(self) -> bool:
        return not (self.retired or in_collection() or _on_worker.get())

    def _block(self, waiter: Waiter, seconds: float) -> bool:
        if not self._may_wait():
            return False
        while self._has_no_thread and self._posted:
            self._run_batch()
        return waiter.block(seconds)

    # For jobs

    def in_thread(self, read: Callable[[*Args], T], *args: *Args) -> Pause[T]:
        def start(resume: Callable[[T | None], None]) -> None:
            self._read_threads.run(lambda: resume(None if self._hurried else attempt(read, *args)))

        return Pause(start, slow=True)

    async def after(self, queues: Collection[JobQueue]) -> None:
        """Wait until all that has been posted to these queues is done."""
        left = set(queues)

        def start(resume: Callable[[None], None]) -> None:
            def arrive(queue: JobQueue) -> None:
                left.discard(queue)
                if not left:
                    resume(None)

            for queue in list(left):
                self.post(queue, arrive, queue)

        if left:
            await Pause[None](start, slow=False)

    @property
    def paused(self) -> Collection[JobQueue]:
        return self._paused

    # The thread

    def _work(self) -> None:
        _on_worker.set(True)
        tick_at = 0.0
        while not self.retired:  # a greenlet, unlike a thread, lives on in a forked child
            self._woken = False
            self._run_batch()
            rest: float | None = None
            if time.monotonic() >= tick_at:
                tick_at, rest = time.monotonic() + TICK_SECONDS, attempt(self._tick)
            self._is_idle = rest is not None and rest > TICK_SECONDS
            self._sleep = sleep = held_lock()
            if not (self._posted or self._woken):
                sleep.acquire(timeout=rest or max(0, tick_at - time.monotonic()))

    def _run_batch(self) -> None:
        for _ in range(min(len(self._posted), _BATCH)):
            queue, job = self._posted.popleft()
            queue.held.append(job)
            self._advance(queue)
        for queue in list(self._paused) if self._hurried else ():
            while queue.paused is not None and queue.paused[1].slow:
                self._resume(queue, queue.paused[1], None)
        attempt(self._commit)
        while self._reached:
            self._reached.pop().resolve()

    def _advance(self, queue: JobQueue) -> None:
        while queue.held and queue.paused is None:
            job, args = queue.held.popleft()
            try:
                result = job(*args)
            except BaseException as fault:  # nothing may end this thread
                self._fail(queue, job, fault)
            else:
                if isinstance(result, CoroutineType):
                    self._step(queue, result, None)

    def _step(self, queue: JobQueue, job: Coroutine[Any, Any, Any], value: object) -> None:
        def resume(found: object) -> None:
            self.post(JobQueue(), self._resume, queue, pause, found)
            self.wake()

        try:
            pause = job.send(value)
            pause.start(resume)
        except StopIteration:
            return
        except BaseException as fault:
            self._fail(queue, job, fault)
            return
        queue.paused = job, pause
        self._paused.add(queue)

    def _resume(self, queue: JobQueue, pause: Pause[Any], value: object) -> None:
        if queue.paused is not None and queue.paused[1] is pause:  # else it was given up on
            job, queue.paused = queue.paused[0], None
            self._paused.discard(queue)
            self._step(queue, job, value)
            self._advance(queue)

    def _fail(self, queue: JobQueue, job: object, fault: BaseException) -> None:
        log_fault(job, fault)
        attempt(queue.failed)
