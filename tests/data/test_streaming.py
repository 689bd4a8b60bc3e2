"""Threads read batches into buffers of their own, which are pinned for CUDA."""

import itertools
import multiprocessing
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from data.samples import arrays, class_folders, same, save_npz
from gpu.pretend import pretend_gpu
from hyperprune.config.federated import PartitionConfig
from hyperprune.data import Data
from hyperprune.data.info import images_path
from hyperprune.data.rows import RowFile
from hyperprune.data.stores import Streamed
from hyperprune.errors import InputError
from hyperprune.protocols import Replica

CPU = torch.device("cpu")


class Numbers:
    """Rows that hold their own index, and a note of who read which."""

    shape = (256, 2)

    def __init__(self, together=1):
        self.seen, self.threads, self.barrier = [], set(), threading.Barrier(together, timeout=60)

    def read(self, indices, rows):
        self.barrier.wait()
        self.seen += indices.tolist()
        self.threads.add((threading.current_thread(), torch.get_num_threads()))
        rows[:] = indices[:, None]


def endless(size):
    return (np.arange(start, start + size) for start in itertools.count(0, size))


def test_the_threads_share_each_batch_and_leave_the_callers_cores_alone():
    rows, before = Numbers(together=3), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        batches = list(Streamed(rows, CPU, 3).fetch(islice(endless(7), 9)))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert torch.cat(batches)[:, 1].tolist() == [*range(63)]  # so no buffer was filled again
    assert [cores for _, cores in rows.threads] == [1, 1, 1]
    assert threading.current_thread() not in dict(rows.threads) and not multiprocessing.active_children()


@pytest.mark.parametrize(("taken", "asked"), [(1, 1), (2, 4), (9, 11)])
def test_a_feed_reads_two_batches_ahead_and_ends_its_threads(taken, asked):
    rows, wanted = Numbers(), endless(4)
    batches = Streamed(rows, CPU, 2).fetch(wanted)
    assert len(list(islice(batches, taken))) == taken and next(wanted)[0] == 4 * asked
    del batches
    for thread, _ in list(rows.threads):
        thread.join(60)
        assert not thread.is_alive()


class Sent(TorchFunctionMode):
    """Notes each tensor that is sent to a device, what it held then, and whether it went without a wait."""

    def __init__(self):
        self.tensors = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and isinstance(args[1], torch.device):
            self.tensors.append((args[0], args[0].clone(), args[0].is_pinned() and kwargs["non_blocking"]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("workers", [0, 2])
def test_all_that_goes_to_a_gpu_leaves_pinned_memory_that_is_never_written_again(prepare, tmp_path, workers):
    class_folders(tmp_path, each=12)
    data = prepare(tmp_path, store_mb=0, workers=workers)
    with pretend_gpu() as device:
        with Sent() as kept:
            expected = list(islice(data.feed(4, 0), 8))
        with Sent() as sent:
            batches = list(islice(Data(data.folder, Replica(device=device)).feed(4, 0), 8))
        assert all(batch.inputs.is_cuda and batch.labels.is_cuda for batch in batches)
        batches = [batch._replace(inputs=batch.inputs.cpu(), labels=batch.labels.cpu()) for batch in batches]
    assert kept.tensors and not any(pinned for *_, pinned in kept.tensors)
    assert sum(tensor.dtype == torch.uint8 for tensor, *_ in sent.tensors) == 8
    assert all(pinned and torch.equal(tensor, then) for tensor, then, pinned in sent.tensors)
    assert same(batches, expected)


def test_a_copy_that_is_cut_short_during_a_job_is_an_error(prepare, tmp_path):
    data = prepare(save_npz(tmp_path, arrays()), cache_mb=0)
    next(data.batches("test", 23))
    path = images_path(data.folder, "test")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        next(data.batches("test", 23))


@pytest.mark.parametrize("partition", [None, PartitionConfig(clients=5, partition="iid")])
def test_batches_that_are_passed_over_are_not_read(prepare, tmp_path, monkeypatch, partition):
    folder = prepare(save_npz(tmp_path, arrays(train=200)), partition=partition, cache_mb=0).folder
    data, read, counts = Data(folder, Replica(0, 2)), RowFile.read, []
    sources = map(data.client, (0, 2, 4)) if partition else [data]
    expected = [batch for source in sources for batch in source.batches("train", 5)][::3]
    monkeypatch.setattr(RowFile, "read", lambda *given: counts.append(len(given[1])) or read(*given))
    assert same(data.spaced("train", 5, 3), expected)
    assert sum(counts) == sum(batch.size for batch in expected)
