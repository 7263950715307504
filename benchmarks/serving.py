"""The server beside `run` on the same prompts, and then under a crowd while its worker is killed.

python -m benchmarks.serving DATA.csv [--clients 64] [--seconds 120]
"""

import argparse
import csv
import itertools
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks.measure import EXAMPLES, GPUPLAN, measure, table
from gpuplan.job.spec.job import read_job
from tests.support.servers import Server

JOB = EXAMPLES / "summarise.yaml"
SAMPLE_SECONDS = 10


def ask(server: Server, prompt: str, stream: bool) -> str:
    reply = server.openai.chat.completions.create(
        model="", messages=[{"role": "user", "content": prompt}], stream=stream
    )
    return "".join(chunk.choices[0].delta.content for chunk in reply) if stream else reply.choices[0].message.content


def crowd(server: Server, expected: list[tuple[str, str]], clients: int, seconds: float) -> str:
    """Half the clients stream. Any error but a status from the server ends the benchmark."""
    outcomes: Counter[str] = Counter()
    turns, ends_at, lock = itertools.cycle(expected), time.monotonic() + seconds, threading.Lock()

    def client(number: int) -> None:
        while time.monotonic() < ends_at:
            prompt, answer = next(turns)
            try:
                outcome = "right" if ask(server, prompt, bool(number % 2)) == answer else "WRONG"
            except openai.APIStatusError as error:
                outcome = f"status {error.status_code}"
                time.sleep(float(error.response.headers["Retry-After"]))
            with lock:
                outcomes[outcome] += 1

    samples = []
    with ThreadPoolExecutor(clients) as threads:
        running = threads.map(client, range(clients))
        for at in range(SAMPLE_SECONDS, int(seconds) + 1, SAMPLE_SECONDS):
            time.sleep(SAMPLE_SECONDS)
            processes = server.processes("launcher.supervisor"), server.processes("spawn_main")
            samples.append([at, *(sum(p.memory_info().rss for p in group) >> 20 for group in processes)])
            if at - SAMPLE_SECONDS < seconds / 2 <= at:
                processes[1][0].kill()
        list(running)
    header, *rows = zip(["second", "supervisor, MiB", "worker, MiB"], *samples, strict=True)
    return (
        f"{dict(outcomes)}, {server.metric('recoveries_total'):.0f} recovery\n\n{table(list(map(str, header)), rows)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.csv")
        run = measure([*GPUPLAN, "run", JOB, arguments.data, "-o", output, "--devices", "cpu", "--dtype", "float32"])
        with output.open(newline="", encoding="utf-8-sig") as file:
            template = read_job(JOB).turns[0][1]
            expected = [(template.render(row), row["result"].removeprefix("'")) for row in csv.DictReader(file)]
        with Server(Path(folder), JOB) as server, ThreadPoolExecutor(arguments.clients) as threads:
            server.ready()
            started = time.perf_counter()
            right = sum(threads.map(lambda pair: ask(server, pair[0], False) == pair[1], expected))
            served, ran = time.perf_counter() - started, run.report["generate_seconds"]
            print(
                f"run {ran:.1f} s, serve {served:.1f} s: {ran / served:.0%}; {right} of {len(expected)} answers equal"
            )
            print(crowd(server, expected, arguments.clients, arguments.seconds))


if __name__ == "__main__":
    main()
