"""The program of a pool process. It is run as a script and imports only what its function needs.

Messages are pickles behind their length. The first brings the function, each further one a call's arguments, and
every reply is a result and an error, one of them None.
"""

import io
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import spawn
from typing import Any

LENGTH = struct.Struct("!Q")
RUNNING = "__asyncstreams_child__"  # Its name among the modules of a pool process.


def describe_parent() -> dict[str, Any]:
    """What a child needs to import as this process does, in the terms of `multiprocessing.spawn.prepare`."""
    main = sys.modules["__main__"]
    parent: dict[str, Any] = {"sys_path": [os.path.abspath(entry) for entry in sys.path], "sys_argv": sys.argv}
    if spec := getattr(main, "__spec__", None):
        parent["init_main_from_name"] = spec.name
    elif path := getattr(main, "__file__", None):
        parent["init_main_from_path"] = os.path.abspath(path)
    return parent


class _Server:
    def __init__(self) -> None:
        self._function: Callable[..., Any] | None = None
        self._parent: dict[str, Any] = {}

    def answer(self, request: bytes) -> bytes:
        try:
            if self._function is None:
                self._set_up(*pickle.loads(request))
                return pickle.dumps((None, None))
            result = self._function(*self._load(request))
        except Exception as error:
            return pickle.dumps((None, _portable(error)))
        try:
            return pickle.dumps((result, None))
        except Exception as error:
            return pickle.dumps((None, TypeError(f"With run_in='process' the result must be picklable: {error}")))

    def _set_up(self, parent: dict[str, Any], function: bytes) -> None:
        sys.path, sys.argv, self._parent = parent["sys_path"], parent["sys_argv"], parent
        self._function = self._load(function)

    def _load(self, data: bytes) -> Any:
        return _Unpickler(data, self._parent).load()


class _Unpickler(pickle.Unpickler):
    """Runs the parent's main script only if something that is sent comes from there."""

    def __init__(self, data: bytes, parent: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parent = parent

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" and sys.modules["__main__"] is sys.modules[RUNNING]:
            spawn.prepare(self._parent)
        return super().find_class(module, name)


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or if that cannot make the trip, the nearest base class that can."""
    note = "In the pool process:\n" + "".join(traceback.format_exception(error)).rstrip()
    for kind in (None, *type(error).__mro__[1:]):
        with suppress(Exception):
            copy: Exception = pickle.loads(pickle.dumps(kind(f"{type(error).__name__}: {error}") if kind else error))
            copy.add_note(note)
            return copy
    return RuntimeError(note)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _exit_for(error: BaseException) -> None:
    """The parent takes a closed socket for this process's end, and an orderly exit would close it long before that."""
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            traceback.print_exception(error)
        _flush_output()
    finally:
        os._exit(status & 0xFF)


def _main(descriptor: int, parent: int) -> None:
    sys.modules[RUNNING] = sys.modules["__main__"]
    # A signal to the whole process group asks the worker to drain, and must not fail the calls that it waits for.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    os.set_inheritable(descriptor, False)
    server, stream = _Server(), socket.socket(fileno=descriptor).makefile("rwb")
    try:
        while head := stream.read(LENGTH.size):
            reply = server.answer(stream.read(*LENGTH.unpack(head)))
            _flush_output()
            stream.write(LENGTH.pack(len(reply)) + reply)
            stream.flush()
    except ConnectionError:
        return
    except BaseException as error:
        _exit_for(error)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
