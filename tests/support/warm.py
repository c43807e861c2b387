"""Spares the programs that launchers and shell scripts start the import of torch.

An interpreter that finds `VARIABLE` set hands its command, environment and streams to a server
(see site/sitecustomize.py), and only waits for the result. The server has imported torch, but
neither Megatron nor the backend, and runs the command in a fork of itself.
"""

import atexit
import contextlib
import functools
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

import torch

from support import forked, gloo

VARIABLE = "TESTS_WARM_SOCKET"
SHARED = "TESTS_SHARED_WARM_SOCKET"  # xdist's workers inherit it, and so need no server each.
MODULES = (
    *("pytest", "omegaconf", "torch._inductor.compile_fx", "torch.distributed.run"),
    *("torch.distributed.checkpoint", "torch.utils.tensorboard"),
    "transformers.models.auto.tokenization_auto",
)


@functools.cache
def variables():
    """Beside a GPU, programs start afresh, since they set up CUDA before they import torch."""
    if torch.cuda.is_available() or sys.platform != "linux":
        return {}
    if path := os.environ.get(SHARED):
        return {VARIABLE: path}
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    path = os.path.join(folder.name, "socket")
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            cwd=os.path.dirname(os.path.dirname(__file__)),
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.kill)
    os.environ[SHARED] = path
    return {VARIABLE: path}


def _serve(listener):
    """Returns only in a fork, with its client. The server ends when the tests' process does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def _watch(pid, client):
    """Reports the program's exit to its client, and ends it if the client is ended first."""

    def end_with_the_client():
        client.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        client.send(bytes([code if code >= 0 else 128 - code]))
    os._exit(0)


def _exit_at_once():
    """Taking torch apart costs a third of a second. Programs that start `fresh` go through that."""
    if "mpi4py.MPI" in sys.modules:  # It finalizes or aborts at the very end of an ordinary exit.
        return
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)


def _main():
    for module in MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    gloo.share_one_thread()
    forked.prepare_to_fork()
    client = _serve(socket.socket(fileno=int(sys.argv[1])))
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as request:
        arguments, environment, folder, sys.path[:] = marshal.load(request)
    if pid := os.fork():
        _watch(pid, client)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    forked.move_into(environment, folder)
    first = arguments[0]
    sys.path.insert(0, folder if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first)))
    try:
        forked.execute(*arguments)
    except SystemExit as end:
        if end.code:
            raise
    _exit_at_once()


if __name__ == "__main__":
    _main()
