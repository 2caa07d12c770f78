"""Write checkpoints and exports in a thread, in order, while training goes on."""

from collections.abc import Callable
from concurrent import futures

from common.runtime import processes

# One for the process, so that a run's files never race with those of an interrupted run.
_thread = futures.ThreadPoolExecutor(1, "writer")


def finish_earlier_writes() -> None:
    """Wait for whatever any run has left to write."""
    _thread.submit(int).result()


class Writer:
    """Runs one run's jobs on the leader. Once one has failed, those behind it are dropped.

    Attributes:
        is_ahead: Whether `submit` returns before the job is done.
    """

    def __init__(self) -> None:
        self.is_ahead = False
        self._latest: dict[str, futures.Future[None]] = {}
        self._failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Whether `wait` has an error to raise. Only the leader knows."""
        return self._failure is not None

    def make_room(self, kind: str) -> None:
        """Wait for the last job of a kind, so that the host holds one copy of what it writes."""
        if kind in self._latest:
            self._latest.pop(kind).result()

    def submit(self, kind: str, job: Callable[[], None]) -> None:
        """Add a job, which must not communicate with other processes."""
        if not self.is_ahead:
            processes.from_leader(job)
        elif not processes.index:
            self.make_room(kind)
            self._latest[kind] = _thread.submit(self._run, job)

    def wait(self) -> None:
        """Return once all is on disk, or raise the first failure in every process."""

        def finish() -> None:
            for kind in list(self._latest):
                self.make_room(kind)
            failure, self._failure = self._failure, None
            if failure:
                raise failure

        processes.from_leader(finish)

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if self._failure is None:
                job()
        except Exception as failure:  # The training thread raises it.
            self._failure = failure
