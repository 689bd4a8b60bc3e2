"""Running a config's jobs on one GPU or two, with neither Snakemake nor MLflow."""

import socket
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from multiprocessing import get_context

from gpu import worker

_HUNG = 600  # seconds


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Ranks:
    """A process for each rank, which starts when it is first needed."""

    def __init__(self, real):
        self.real, self._pools = real, []

    def call(self, count, function, *arguments):
        """What the first of so many ranks returns. A failure ends them all, as the others would wait."""
        if not self._pools:
            self._pools = [
                ProcessPoolExecutor(1, get_context("spawn"), worker.start, (self.real, rank))
                for rank in range(2)
            ]
        futures = [pool.submit(function, *arguments) for pool in self._pools[:count]]
        try:
            done, unfinished = wait(futures, _HUNG, FIRST_EXCEPTION)
            for future in done:
                future.result()
            assert not unfinished, f"{function.__name__}{arguments} hangs"
        except BaseException:
            self.close()
            raise
        return futures[0].result()

    def chain(self, file, interrupted):
        """Returns the run folder, and the jobs that were stopped once and then resumed."""
        run, jobs = self.call(1, worker.plan, file)
        resumed = []
        for folder, count in jobs.items():
            if not self.call(count, worker.job, run, folder, count, _free_port(), interrupted):
                assert self.call(count, worker.job, run, folder, count, _free_port(), False)
                resumed.append(folder)
        return run, resumed

    def close(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self._pools = []
