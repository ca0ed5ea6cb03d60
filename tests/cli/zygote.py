"""Runs the command's real `main` in a fork for each request, so that a test does not pay for the imports."""

import json
import os
import signal
import sys

import asyncstreams._cli.commands
from asyncstreams._cli import main

for request in sys.stdin:
    folder, words, variables = json.loads(request)
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        os.chdir(folder)
        os.environ.update(variables)
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            os.dup2(os.open(f".{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC if number else os.O_RDONLY), number)
        sys.argv = [asyncstreams.__name__, *words]
        main()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
