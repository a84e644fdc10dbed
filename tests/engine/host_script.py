"""One of two hosts, which goes through several runs and prints how each one ended."""

import json
import sys
import threading
import time

import jax

import sae_jax
from sae_jax.engine.progress import Interrupted
from sae_jax.studies import runner


def main(index, coordinator, folder, bucket):
    store_trial, endings = runner.store_trial, {}
    jax.process_index = lambda: 0  # A TPU's own numbering need not be the one that was asked for.

    def attempt(name, out, before_storing=lambda: None, **keywords):
        def store(*arguments):
            before_storing()
            store_trial(*arguments)

        runner.store_trial = store
        hosts = {"coordinator": coordinator, "task_index": index, "task_count": 2}
        scan = {
            "data": f"{folder}/pairs.npz",
            "method": "ridge",
            "scan": {"ridge": [100, 10, 1, 0.1]},
        }
        try:
            run = sae_jax.run(
                "map", out=out, baseline=False, report=False, **hosts | scan | keywords
            )
            endings[name] = [row["selected"] for row in run.results]
        except (sae_jax.UsageError, Interrupted, OSError) as error:
            endings[name] = f"{type(error).__name__}: {error}"

    def fail():
        if index == 0:
            raise OSError("disk full")

    def stop_one():
        stop.set() if index == 1 else stop.wait(30)

    attempt("apart", f"{folder}/own{index}")
    attempt("no data", f"{folder}/run", data=f"{folder}/{['pairs.npz', 'none.csv'][index]}")
    attempt("slow", f"{bucket}/run", lambda: time.sleep(0.5 * index))
    attempt("failed", f"{folder}/failed", fail)
    attempt("stopped", f"{folder}/stopped", stop_one, stop=(stop := threading.Event()))
    print(json.dumps(endings))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
