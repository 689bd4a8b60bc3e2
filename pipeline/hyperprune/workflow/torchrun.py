"""torchrun, whose first argument is the seconds that it gives its workers to save before it kills them."""

import sys
from signal import Signals

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import PContext


def main(seconds: str, *arguments: str) -> None:
    """torch 2.11 has no `--shutdown-timeout`, and later ones ignore it once any worker has exited."""
    close = PContext.close

    def patiently(self: PContext, death_sig: Signals | None = None, timeout: int = 0) -> None:
        close(self, death_sig, int(seconds))

    PContext.close = patiently  # type: ignore[method-assign]
    run.main(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
