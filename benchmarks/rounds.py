"""Time one contender, a round whenever it is asked. Old Pythons run this file too.

    python -m benchmarks.rounds MODULE.FUNCTION DATA SCRATCH

The function takes the two folders, sets itself up, and returns a round of work. A round
returns how much it did, and anything that is to be compared with the other contenders'.
"""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path

MARK = "round: "


def main(name: str, data: str, scratch: str) -> None:
    """Answer each line of input with a line of JSON."""
    module, function = name.split(".")
    contender = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    work = None
    for _ in sys.stdin:
        work = work or contender(Path(data), Path(scratch))
        wall, processor = time.perf_counter(), time.process_time()
        amount, result = work()
        times = {
            "seconds": time.perf_counter() - wall,
            "cpu_seconds": time.process_time() - processor,
        }
        print(MARK + json.dumps({"amount": amount, **times, "result": result}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
