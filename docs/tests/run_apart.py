"""Runs pieces of code, each in a process of its own, and prints a list of their exit codes.

It reads a JSON list whose first piece they all share, so that TensorFlow is imported once.
"""

import json
import multiprocessing
import sys

import pytest

ASSERTION_FAILED = 3


def run(code, namespace):
    try:
        exec(code, namespace)
    except (AssertionError, pytest.fail.Exception):
        sys.exit(ASSERTION_FAILED)


def exit_code(code, namespace):
    process = multiprocessing.get_context("fork").Process(target=run, args=(code, namespace))
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    shared, *pieces = json.load(sys.stdin)
    namespace = {}
    exec(shared, namespace)
    print(json.dumps([exit_code(piece, namespace) for piece in pieces]))
