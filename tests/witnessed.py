"""An env that writes its own episodes to a file, from any process, and can kill its trainer."""

import json
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
from toys import Counting


def newest_checkpoint(folder, pattern):
    return max((path.stat().st_mtime_ns for path in Path(folder).glob(pattern)), default=0)


class Witnessed(Counting):
    """Each line has a return, a length, and which checkpoint was the newest when it ended."""

    def __init__(self, config=None):
        super().__init__(30)
        self.calls, self.evaluates = 0, bool(config)

    def step(self, action):
        self.calls += 1
        plan = json.loads(os.environ["WITNESS"])
        if self.calls == plan["kill_at"] and not self.evaluates:
            time.sleep(0.7)  # So that rows from after the checkpoint have reached the disk.
            os.killpg(plan["pid"], signal.SIGKILL)
            time.sleep(60)
        result = super().step(action)
        if any(result[2:4]) and not self.evaluates:
            newest = newest_checkpoint(plan["folder"], plan["checkpoints"])
            with Path(plan["folder"], "truth").open("a") as file:
                print(json.dumps([*self.truth[-1], newest]), file=file)
        return result


gym.register("Witnessed-v0", Witnessed)
