"""The threads that run futures' callbacks."""

import queue
import threading
from collections.abc import Callable

Task = Callable[[], None]

_MAX_IDLE = 4


class CallbackThreads:
    """A callback may wait for anything, so none queues behind another, or runs on a thread that moves data.

    A ThreadPoolExecutor would refuse the callbacks of the calls that are finished at exit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()  # None ends a thread.
        self._threads: set[threading.Thread] = set()
        self._idle, self._closed = 0, False

    def run(self, task: Task) -> None:
        with self._lock:
            try:
                if self._idle:
                    self._idle -= 1
                else:
                    thread = threading.Thread(target=self._serve, name="pyshmem-callbacks", daemon=True)
                    thread.start()
                    self._threads.add(thread)
                return self._tasks.put(task)
            except RuntimeError:
                pass  # Python 3.12 starts no thread at exit.
        task()

    def close(self) -> None:
        with self._lock:
            for _ in range(self._idle):
                self._tasks.put(None)
            self._idle, self._closed = 0, True
        while others := self._threads.copy() - {threading.current_thread()}:
            for thread in others:
                thread.join()
                self._threads.discard(thread)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors.
            with self._lock:
                if self._closed:
                    return
                if self._idle >= _MAX_IDLE:
                    return self._threads.discard(threading.current_thread())
                self._idle += 1
