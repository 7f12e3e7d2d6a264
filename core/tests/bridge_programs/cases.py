"""Lets one process serve many tests, since importing TensorFlow takes seconds."""

import faulthandler
import json
import sys
import traceback
from pathlib import Path

SECONDS_TO_HANG = 240


def main(namespace):
    """Run each `case_*` function, and append its traceback or None to the file in argv[1]."""
    results, *wanted = sys.argv[1:]
    for name, case in list(namespace.items()):
        if name.startswith("case_") and name in (wanted or [name]):
            faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True)
            try:
                case()
                failure = None
            except BaseException:
                failure = traceback.format_exc()
            with Path(results).open("a") as file:
                print(json.dumps([name, failure]), file=file)
