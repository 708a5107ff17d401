"""Calls peer libraries in the environment that `make peers` builds, where their version limits cannot affect ours."""

import atexit
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

PEER_PYTHON = Path(__file__).parent.parent / ".venv/peers/bin/python"


@cache
def start_worker():
    if not PEER_PYTHON.exists():
        sys.exit("This benchmark needs the peer libraries. Run: make peers")
    worker_script = Path(__file__).parent / "peer_environment/worker.py"
    worker = subprocess.Popen([PEER_PYTHON, worker_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(worker.communicate)
    return worker


def call_peer(function_name, *arguments):
    """Return the result of the function of that name in peer_environment/worker.py."""
    worker = start_worker()
    pickle.dump((function_name, arguments), worker.stdin)
    worker.stdin.flush()
    if not worker.stdout.peek(1):
        sys.exit(f"The peer worker failed in {function_name}; its traceback is above.")
    return pickle.load(worker.stdout)
