"""The reward of these runs, and what stopped them."""

import os
import signal

from coach.callbacks import Callback


def evens(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


class Preempt(Callback):
    def on_step_end(self, metrics):
        if str(metrics["step"]) == os.environ.get("PREEMPT_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
