"""A chain of jobs that counts the examples which are alive as floats."""

import os

from torch.multiprocessing.reductions import StorageWeakRef

import forked
from hyperprune.data import loading
from hyperprune.stages import __main__ as stages


def chain(words, until):
    """Prints the most that each job held at once, and how many it was given in all."""
    alive, counts, make, entry_of = [], [], loading.Batch, stages.entry_of

    def counted(inputs, *rest):
        alive[:] = [(storage, size) for storage, size in alive if not storage.expired()]
        alive.append((StorageWeakRef(inputs.untyped_storage()), len(inputs)))
        counts.append((sum(size for _, size in alive), len(inputs)))
        return make(inputs, *rest)

    def counting(job):
        def entry(*given):
            counts[:] = [(0, 0)]
            alive.clear()
            entry_of(job)(*given)
            held, sizes = zip(*counts, strict=True)
            os.write(1, f"\n{job.folder} held {max(held)} of {sum(sizes)}\n".encode())

        return entry

    loading.Batch, stages.entry_of = counted, counting
    forked.chain(words, until)
