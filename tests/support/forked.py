"""Runs Python programs in processes that are forked from a server which has imported Megatron.

That import takes longer than most tests.
"""

import atexit
import gc
import multiprocessing.util
import os
import runpy
import sys
import tempfile
import types
import weakref

import torch


def context():
    multiprocessing.set_forkserver_preload(["support.preload"])
    multiprocessing.util.get_temp_dir()  # Once it is made, the forked processes share it.
    # The server is started with this process's environment, but not with its `sys.path`.
    paths = [path for path in sys.path if os.path.isdir(os.path.join(path, "support"))]
    known = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([*known, *paths])))
    return multiprocessing.get_context("forkserver")


def prepare_to_fork():
    """For a server that has imported all that its forks share."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False  # Each process would unregister torch's operators one by one.
    gc.freeze()  # A collection would copy all of these pages in every process.


def start(arguments, environment, folder, log):
    """A process that runs `python *arguments`, and appends all that it prints to `log`."""
    process = context().Process(target=_main, args=(arguments, environment, folder, log))
    process.start()
    return process


def _main(arguments, environment, folder, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    move_into(environment, folder)
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [path for path in paths if path and path not in sys.path]
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    try:
        execute(*arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


def move_into(environment, folder):
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir(folder)


def execute(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")
