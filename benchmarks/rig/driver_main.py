"""A Ray driver. For each number on standard input, it submits one task that needs one CPU."""

import json
import sys
import time

import ray


def report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def main() -> None:
    ray.init(log_to_driver=False)
    task = ray.remote(lambda: None)
    report("connected")
    results = []
    for line in sys.stdin:
        # Tasks of one shape would queue in the driver, which reports them on a timer of its own.
        prepared = task.options(num_cpus=1, resources={"ticket": int(line)})
        submit_s = time.time()
        results.append(prepared.remote())
        report("submitted", time_s=submit_s)


if __name__ == "__main__":
    main()
