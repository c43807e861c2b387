#!/usr/bin/env python3
"""What the start-up hook costs a program that does not select the backend.

Both figures are CPU time inside a fresh interpreter: whole runs vary by more than the hook takes.
"""

import os
import statistics
import subprocess
import sys
import sysconfig

HOOK = "te_backend_startup.pth"
# Under -S, this does what `site` would have done, with a clock on our file.
START = f"""
import os, site, sys, time
sys.path.append(folder := sys.argv[1])
for name in sorted(os.listdir(folder)):
    if name.endswith(".pth") and name != {HOOK!r}:
        site.addpackage(folder, name, set())
start = time.thread_time()
site.addpackage(folder, {HOOK!r}, set())
print(time.thread_time() - start)
assert "megatron_plugin.startup" in sys.modules, "te-backend is not installed for this Python"
"""
# After that, all it does is to be asked about each module that is imported before Megatron.
IMPORT = """
import gc, sys, time
gc.disable()  # or a collection of torch's objects may fall to the hook
[watcher] = [each for each in sys.meta_path if "import_hook" in type(each).__module__]
find_spec, spent = watcher.find_spec, []
def timed(name, path, target=None):
    _, before, start = time.thread_time(), time.thread_time(), time.thread_time()
    spec = find_spec(name, path, target)
    spent.append(time.thread_time() - start - (start - before))  # less the clock's own cost
    return spec
watcher.find_spec = timed
import torch, megatron.core
print(sum(spent))
"""


def report(name: str, runs: int, *arguments: str) -> None:
    command, environment = [sys.executable, "-P", *arguments], {**os.environ, "TE_BACKEND": "0"}
    times = []
    for _ in range(1 + runs):
        job = subprocess.run(command, env=environment, capture_output=True, text=True)
        if job.returncode:
            sys.exit(job.stderr)
        times.append(1e3 * float(job.stdout.split()[-1]))
    del times[0]  # it may have written bytecode
    spread = f"{min(times):.2f} to {max(times):.2f}"
    print(f"{name:29}{statistics.median(times):.2f} ms (median of {runs}, {spread})")


if __name__ == "__main__":
    report("interpreter start", 21, "-S", "-c", START, sysconfig.get_path("purelib"))
    report("import torch, megatron.core", 3, "-c", IMPORT)
