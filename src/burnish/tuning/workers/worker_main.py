"""The program that each worker process runs. Its argument is the descriptor of a connection to its parent.

The first message is the parent's `sys.path` and a module to import. Each later one is a pickled function with its
arguments, and is answered with `(True, result)` or `(False, message)`.

It is run by its path, and imports only the standard library: burnish may not be importable until `sys.path` is set.
"""

import ctypes
import gc
import importlib
import os
import pickle
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection

PR_SET_PDEATHSIG = 1
PARENT_DIED = signal.SIGUSR2
ALLOCATIONS_PER_COLLECTION = 200_000  # lowering makes many objects and few cycles, so collections find little


def clean_up_and_die(folder: str) -> None:
    """Remove the temporary folder, and kill this process together with its children, such as a linker."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def die_with_parent(folder: str) -> None:
    """Arrange to clean up when the thread that started this process ends, even by `kill -9`.

    A thread waits for the signal, because a Python handler would not run while a job is inside native code.
    """

    def wait() -> None:
        signal.sigwait([PARENT_DIED])
        clean_up_and_die(folder)

    signal.pthread_sigmask(signal.SIG_BLOCK, [PARENT_DIED])
    threading.Thread(target=wait, daemon=True).start()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, PARENT_DIED)


def serve(connection: Connection) -> None:
    sys.path[:], module = connection.recv()
    importlib.import_module(module)
    connection.send(True)
    while True:
        message = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(message)
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, f"{type(error).__name__}: {error}"))


def main() -> None:
    folder = os.environ["TMPDIR"]  # read now, since a job may change the environment
    die_with_parent(folder)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    connection = Connection(int(sys.argv[1]))
    try:
        serve(connection)
    except (EOFError, OSError):
        clean_up_and_die(folder)


if __name__ == "__main__":
    main()
