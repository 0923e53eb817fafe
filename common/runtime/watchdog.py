"""End a step that hangs, with its stacks in the log, rather than let it sit out its time limit."""

import faulthandler
import os
import sys
import threading
import time

_LOOK_SECONDS = 0.5
# If the hung call holds the interpreter's lock, our thread cannot run. faulthandler's can.
_LAST_RESORT_SECONDS = 30


class Watchdog:
    """`minutes` gives the allowance of each phase. 0 is no limit."""

    def __init__(self, minutes: dict[str, float], ends_with_parent: bool = False) -> None:
        self._minutes, self._ends_with_parent = minutes, ends_with_parent
        self._phase, self._fed = "loading", time.monotonic()

    def feed(self, phase: str) -> None:
        self._phase, self._fed = phase, time.monotonic()

    def seconds_for(self, phase: str) -> float | None:
        return self._minutes.get(phase, 0) * 60 or None

    def start(self) -> None:
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, parent: int) -> None:
        while True:
            # A rank that outlives a killed torchrun would race the resumed run.
            if self._ends_with_parent and os.getppid() != parent:
                os._exit(1)
            minutes = self._minutes.get(self._phase, 0)
            left = self._fed + minutes * 60 - time.monotonic()
            if not minutes:
                faulthandler.cancel_dump_traceback_later()
            elif left > 0:
                faulthandler.dump_traceback_later(left + _LAST_RESORT_SECONDS, exit=True)
            else:
                self._fail(minutes)
            time.sleep(_LOOK_SECONDS)

    def _fail(self, minutes: float) -> None:
        faulthandler.dump_traceback()
        setting = "stall_minutes"
        if self._phase == "loading":
            setting = "load_minutes"
        print(
            f"error[stalled]: no progress for {minutes:g} minutes while {self._phase}; the stacks "
            f"are above. If the step is only slow, raise slurm_config.{setting}.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
