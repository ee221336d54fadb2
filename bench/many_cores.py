"""The best speed-up that many cores could give a step, from a trace of its tasks on this machine.

A run with that many threads cuts its work as it would there. Each task's CPU time is traced, and
each burst's tasks are then dealt out to the cores, the longest first. What lies between bursts
stays on one core. Memory, caches and barriers are taken to cost no more than they do here.
"""

import argparse
import heapq
import json
import tempfile
from collections import Counter
from pathlib import Path

from runs import train
from shapes import SHAPES


def finishing_time(tasks: list[float], cores: int) -> float:
    loads = [0.0] * cores
    for task in sorted(tasks, reverse=True):
        heapq.heapreplace(loads, loads[0] + task)
    return max(loads)


def best_times(flags: str, cores: int, steps: int) -> Counter[str]:
    """Microseconds of the quickest step, by op."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        train(f"{flags} --threads {cores} --timing-log-level 2 --trace-file {trace}", steps)
        events = json.loads(trace.read_text())["traceEvents"]
    finished: list[Counter[str]] = []
    bursts: list[tuple[str, float, list[float]]] = []
    op = ""
    for event in events:
        name, cpu_time = event["name"], event.get("tdur", 0.0)
        if name == "task":
            bursts[-1][2].append(cpu_time)
        elif name == "burst":
            bursts.append((op, cpu_time, []))
        elif name == "step":
            times = Counter({"between bursts": round(cpu_time - sum(b[1] for b in bursts))})
            for owner, _, tasks in bursts:
                times[owner] += round(finishing_time(tasks, cores))
            finished.append(times)
            bursts = []
        else:
            op = name
    return min(finished[1:], key=Counter.total)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["G", "long"], help=", ".join(SHAPES))
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--flags", default="", help="more of bevatron's, as in --flags=--bf16")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        all_flags = f"{SHAPES[shape].flags} {arguments.flags}"
        one = best_times(all_flags, 1, arguments.steps)
        many = best_times(all_flags, arguments.cores, arguments.steps)
        print(f"{shape}: {one.total() / many.total():.1f}x on {arguments.cores} cores")
        for part, time in many.most_common(12):
            print(f"  {part:28} {time / many.total():6.1%} of that step, {one[part] / time:5.1f}x")
