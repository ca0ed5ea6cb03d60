"""Handlers for pool processes, in a module that is quick to import."""

import os
import signal
import threading
import time
from pathlib import Path


class Picky(ConnectionError):
    """Unpickling calls a constructor with the one message, which this does not take."""

    def __init__(self, host, port):
        super().__init__(f"{host}:{port}")


def obey(order):
    match order:
        case ["sleep", seconds]:
            time.sleep(seconds)
        case ["meet", directory, count]:
            Path(directory, str(os.getpid())).touch()
            while len(os.listdir(directory)) < count:
                time.sleep(0.005)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            raise SystemExit(3)
        case "linger":
            threading.Thread(target=time.sleep, args=[100]).start()
            raise SystemExit(4)
        case "complain":
            raise SystemExit("no licence")
        case "escape":
            raise KeyboardInterrupt
        case "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGTERM)
        case "lock":
            return threading.Lock()
        case "picky":
            raise Picky("db", 5432)
        case "missing":
            raise KeyError(order)
    return os.getpid()


def twice(value):
    yield from (value, value)


def reverse_each(values):
    return [value[::-1] for value in values]


class SlowToLoad:
    def __reduce__(self):
        return _load_slowly, ()

    def __call__(self, value):
        return value


def _load_slowly():
    time.sleep(0.6)
    return SlowToLoad()
