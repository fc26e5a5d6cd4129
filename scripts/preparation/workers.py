"""Runs a function over a stream of batches on several cores, and gives the results in order."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
BATCHES_PER_WORKER = 2
ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}

inherited_work: Callable[[Any], Any]  # Set in each worker.


def usable_cores() -> int:
    """A batch system binds a job to some cores. A container may see them all, and have a quota instead."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def follow_parent(parent: int) -> None:
    """Ctrl-C and Slurm signal every process, but a worker that ends in the middle of a result would hang the pool."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(ENDINGS, 1)
        if received and received.si_pid == parent:
            break
    os._exit(1)


def start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global inherited_work
    inherited_work = work
    threading.Thread(target=follow_parent, args=(parent,), daemon=True).start()


def run_batch(batch: object) -> Any:
    return inherited_work(batch)


def start_pool(work: Callable[[Any], Any], workers: int) -> ProcessPoolExecutor:
    """Forked workers share the loaded tokenizer. Fresh ones would each spend seconds importing transformers."""
    others = set(multiprocessing.active_children())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)  # The workers keep these blocked, for follow_parent.
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), start_worker, (work, os.getpid()))
        pool.submit(int)  # The first task starts them all.
    except (OSError, RuntimeError) as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise ChildProcessError(f"cannot start {workers} workers: {error}; give a smaller --workers") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterator[Batch], workers: int
) -> Generator[Result, None, None]:
    """Unlike the pools' own `map`, this reads only a few batches ahead. Closing it ends the workers."""
    if sys.platform != "linux":  # Forking is not safe there, which leaves the tokenizer's own threads.
        yield from map(work, batches)
        return
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each worker has one core.
    first = list(islice(batches, workers))
    workers, batches = len(first), chain(first, batches)
    if workers <= 1:
        yield from map(work, batches)
        return
    pool = start_pool(work, workers)
    pending: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(run_batch, batch))
            if len(pending) > BATCHES_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise ChildProcessError("a worker was killed; if memory ran out, give a smaller --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)
