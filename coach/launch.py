"""torchrun, but a pre-empted run gets all the time that its scheduler gives:

    python -m coach.launch --standalone --nproc_per_node gpu -m coach sft ...

torchrun kills its ranks 30 seconds after a SIGTERM, which may be before the step and its checkpoint are done. Before
torch 2.12 no option changes that.
"""

import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException

TORCHRUN_SECONDS = 30
_WEEK = 7 * 24 * 3600


def main() -> None:
    """Run torchrun on the command line's arguments."""
    close = PContext.close

    def close_patiently(
        ranks: PContext, death_sig: signal.Signals | None = None, timeout: int = TORCHRUN_SECONDS
    ) -> None:
        # torchrun also closes the ranks after one has failed. The others may then hang, so that limit stays.
        error = sys.exception()
        if isinstance(error, SignalException) and error.sigval == signal.SIGTERM and timeout == TORCHRUN_SECONDS:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler may repeat it, and ends the wait with SIGKILL
            timeout = _WEEK
        close(ranks, death_sig, timeout)

    PContext.close = close_patiently  # type: ignore[method-assign, assignment]
    run.main()


if __name__ == "__main__":
    main()
