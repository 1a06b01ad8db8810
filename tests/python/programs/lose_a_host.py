"""Adds until that fails, shrinks, and prints JSON at each step. The argument may be `force`."""

import json
import sys
import time

import numpy as np

import kingpost


def tell(**facts):
    print(json.dumps(facts), flush=True)


def total(comm):
    return int(comm.all_reduce(np.full(50_000, 10**rank))[-1])


comm = kingpost.init(device="cpu", timeout=60)
rank = comm.rank
tell(total=total(comm))
try:
    while True:
        total(comm)
        time.sleep(0.02)
except kingpost.Error as error:
    tell(kind=type(error).__name__, ranks=list(error.ranks), text=str(error), at=time.time())
try:
    with comm.shrink(force=sys.argv[1] == "force") as survivors:
        tell(total=total(survivors))
except kingpost.Error as error:
    tell(refusal=str(error))
