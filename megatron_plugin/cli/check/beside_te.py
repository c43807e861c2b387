"""Times the check's model on Transformer Engine, in a process of its own for each rank.

Megatron is patched in this process. And whatever TE does there, be it a crash or a hang, costs
only the comparison.
"""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_plugin.cli.check.model import why_unsound
from megatron_plugin.cli.check.outcome import Outcome

PROGRAM = [sys.executable, "-m", "megatron_plugin.cli.check.te_process"]
SETTINGS = ("tp", "tokens", "hidden_size", "recipe", "bootstrap", "timeout")
# With the launcher's variables, an MPI inside TE could abort the whole job in this rank's name.
WITHHELD = re.compile("TE_BACKEND$|OMPI_|PMIX?_|HYDRA_|MPI_LOCAL")
# Of a check's timeout, which would end the job.
SHARE_TO_RUN, SHARE_TO_DIE = 0.8, 0.1
POLL = 0.1  # seconds
MOST_SPREAD = 0.1  # of either side's steps; beyond it, a ratio says little


def why_not(flags: Namespace, device: torch.device) -> str | None:
    if flags.no_te:
        return "--no-te is set"
    if not importlib.util.find_spec("transformer_engine"):
        return "Transformer Engine is not installed on every rank"
    return None if device.type == "cuda" else "Transformer Engine needs a GPU"


class Job(NamedTuple):
    """One rank's part of a job on TE. `store` is the check's, where that job's ranks meet too."""

    flags: Namespace
    rank: int
    size: int
    device: torch.device
    store: dist.Store

    def time(self, overlap: bool, ours: dict[str, Any]) -> Outcome:
        """`ours` is the same training on this backend. It never fails."""
        name = "TE with overlap" if overlap else "TE"
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                found = self._run(name, overlap, Path(folder))
        except (OSError, ValueError) as error:
            found = Outcome("warning", f"TE's process could not be run: {error}")
        if isinstance(found, Outcome):
            self.store.set(f"lost/{name}", "")  # or the other ranks' would wait for this one
            return found
        if problem := why_unsound(found):
            return Outcome("warning", f"TE's training gave {problem}", found)
        theirs, own = found["step_seconds"], ours["step_seconds"]
        detail = (
            f"{theirs * 1e3:.1f} ms a step on TE {found['te_version']}, {own * 1e3:.1f} here, "
            f"{theirs / own:.2f}x; sixth loss {found['loss'][-1]:.4f}, {ours['loss'][-1]:.4f} here"
        )
        if (spread := max(found["step_spread"], ours["step_spread"])) > MOST_SPREAD:
            detail += f"\nsteps vary by {spread:.0%}, so this ratio is rough; is the machine busy?"
        return Outcome("measured", detail, {**found, "own_step_seconds": own})

    def _run(self, name: str, overlap: bool, folder: Path) -> dict[str, Any] | Outcome:
        result, log = folder / "result.json", folder / "log"
        order = {setting: getattr(self.flags, setting) for setting in SETTINGS}
        order |= dict(name=name, overlap=overlap, rank=self.rank, size=self.size)
        order |= dict(device=str(self.device), result=str(result), parent=os.getpid())
        with log.open("w") as output:
            process = subprocess.Popen(
                [*PROGRAM, json.dumps(order)],
                env={key: value for key, value in os.environ.items() if not WITHHELD.match(key)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its compilers can be ended with it
            )
        try:
            stopped = self._wait(process, name)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                process.wait(SHARE_TO_DIE * self.flags.timeout)
        if stopped is None and process.returncode == 0:
            return json.loads(result.read_text())
        text = log.read_text(errors="replace")
        outcome = stopped or Outcome("warning", f"TE's process {_fate(process.returncode, text)}")
        outcome.figures["log"] = text[-2000:]
        return outcome

    def _wait(self, process: subprocess.Popen[bytes], name: str) -> Outcome | None:
        """None if it has ended by itself."""
        limit, start = SHARE_TO_RUN * self.flags.timeout, time.monotonic()
        while process.poll() is None:
            if self.store.check([f"lost/{name}"]):
                return Outcome("skipped", "TE's process was lost on another rank")
            if time.monotonic() - start > limit:
                return Outcome("warning", f"TE's process was ended after {limit:.0f} s")
            time.sleep(POLL)
        return None


def _fate(status: int, log: str) -> str:
    fate = f"exited with {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
    errors = re.findall(r"\w*(?:Error|Exception): .*", log)
    return f"{fate}: {errors[-1][:300]}" if errors else fate
