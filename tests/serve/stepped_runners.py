"""Runners of a watched folder, as processes that stop before each call to the file system until told to go on.

So a seed decides the order of all their calls, what their clocks say, and where each is frozen, interrupted or killed.
It is a program of its own since it forks, which a process with JAX must not: python -m ... FOLDER SCENARIO SEEDS
"""

import itertools
import json
import logging
import math
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from multiprocessing import Pipe
from pathlib import Path

from jaxllm.serve.batch import answers
from jaxllm.serve.batch.watch import Watcher, WatchOptions

TIMEOUT = 6000  # of a claim. No heartbeat comes by itself in that time, and any step may move a clock past it.
CALLS = {"open", "os.rename", "os.listdir", "os.scandir", "os.remove", "os.mkdir", "os.rmdir", "os.utime"}
seen = Counter()


def work(jobs, pipe):
    clock, real_stat = [random.uniform(0, 1e9)], os.stat

    def pause(*report):
        pipe.send(report)
        if (order := pipe.recv()) == "interrupt":
            raise KeyboardInterrupt
        clock[0] += order

    def run(pending, results, wanted):
        statuses = Counter()
        for job in itertools.takewhile(lambda _: wanted(), pending):
            answer = f"{os.getpid()}-{os.urandom(4).hex()}"
            pause("answer", job.request["prompt"], answer)
            results.add(job, {"status": "finished", "answer": answer})
            statuses["finished"] += 1
        return statuses

    watcher = Watcher(jobs, jobs / "results", WatchOptions(settle=0.01, claim_timeout=TIMEOUT))
    time.monotonic = lambda: clock[0]
    os.fsync = lambda descriptor: pause("fsync")
    os.stat = lambda *arguments, **options: pause("stat") or real_stat(*arguments, **options)
    sys.addaudithook(lambda event, arguments: event in CALLS and pause(event))
    while True:
        pause("idle" if watcher.look(lambda: run) else "waiting")


class Runner:
    def __init__(self, jobs):
        self.pipe, theirs = Pipe()
        if not (pid := os.fork()):
            try:
                work(jobs, theirs)
            except Exception:
                os.write(2, traceback.format_exc().encode())
                theirs.send(("crashed",))
            finally:
                os._exit(0)
        theirs.close()
        self.pid, self.next = pid, self.pipe.recv()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.pipe.close()


class World:
    """Checks after every step what a user could see. One that `collects` takes results away as they appear."""

    def __init__(self, jobs, collects=False):
        jobs.mkdir()
        self.jobs, self.collects, self.runners, self.removed = jobs, collects, [], set()
        self.prompts, self.published, self.promised, self.inodes = {}, {}, {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        for runner in self.runners:
            runner.kill()

    def append(self, name):
        """Two more jobs, so that whole results have an even number."""
        prompts = self.prompts.setdefault(name, [])
        prompts += [f"{name} {len(prompts) + n}" for n in range(2)]
        (self.jobs / name).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    def remove(self, name):
        (self.jobs / name).unlink(missing_ok=True)
        self.removed.add(name)

    def start(self):
        self.runners.append(Runner(self.jobs))
        return self.runners[-1]

    def kill(self, runner):
        seen[f"killed before {runner.next[0]}"] += 1
        self.runners.remove(runner)
        runner.kill()

    def step(self, runner, order=1):
        if runner.next[0] == "answer" and order != "interrupt":
            _, prompt, answer = runner.next
            holds = any(f"-{runner.pid}-" in token.split(",")[1] for token in self.tokens(prompt.split()[0]))
            seen["answers" if holds else "answers after a takeover"] += 1
            if holds:
                assert prompt not in self.promised, f"{prompt} was answered twice"
                self.promised[prompt] = answer
        runner.pipe.send(order)
        try:
            runner.next = runner.pipe.recv()
        except EOFError:
            runner.next = ("gone",)
            self.kill(runner)
        assert runner.next != ("crashed",)
        self.check()

    def tokens(self, name):
        folder = self.jobs / "results/.claims" / name / "token"
        return os.listdir(folder) if folder.exists() else []

    def check(self):
        for name, prompts in self.prompts.items():
            tokens = self.tokens(name)
            assert len(tokens) <= 1, tokens
            if name in self.removed and not tokens:  # forgotten, with what was not published
                self.promised = {p: a for p, a in self.promised.items() if p not in prompts or p in self.published}
            if not (path := self.jobs / "results" / name).exists():
                assert self.collects or name not in self.inodes, f"{path} has gone"
                continue
            results = [json.loads(line) for line in path.read_text().splitlines()]
            assert sorted(result["request"]["prompt"] for result in results) == sorted(prompts[: len(results)])
            assert len(results) % 2 == 0 and len(results) >= len(self.published.keys() & prompts), "not whole"
            new = {result["request"]["prompt"]: result["answer"] for result in results}
            assert new == {p: self.promised.setdefault(p, new[p]) for p in new}, "a finished answer was replaced"
            if self.collects or self.inodes.get(name) != path.stat().st_ino:
                assert new.keys() - self.published.keys(), f"{path} was published twice"
            self.published |= new
            self.inodes[name] = path.stat().st_ino
            if self.collects:
                path.unlink()

    def run_to_the_end(self, runner):
        for _ in range(5000):
            if runner not in self.runners:
                return
            self.step(runner, TIMEOUT)
            if runner.next == ("idle",):
                return
        raise AssertionError("a runner never came to an end")

    def finish(self):
        """A new runner answers everything. Then the others wake, and at last nothing is left of the claims."""
        self.run_to_the_end(last := self.start())
        assert sorted(self.published) == sorted(prompt for prompts in self.prompts.values() for prompt in prompts)
        for runner in list(self.runners):
            self.run_to_the_end(runner)
        for name in self.prompts:
            self.remove(name)
        for _ in range(3):
            self.run_to_the_end(last)
        assert os.listdir(self.jobs / "results/.claims") == []


def at_every_point(folder, fate, takes_over):
    """A runner meets its fate after each number of steps, with a new file or with one whose runner died."""
    for steps in itertools.count():
        with World(folder / f"{fate}-{takes_over}-{steps}", collects=True) as world:
            world.append("a.jsonl")
            if takes_over:
                first = world.start()
                while not world.promised:
                    world.step(first)
                world.kill(first)
            runner = world.start()
            for _ in range(steps):
                world.step(runner, TIMEOUT)
            if runner.next == ("idle",):
                return
            if fate == "killed":
                world.kill(runner)
            elif fate == "interrupted":
                world.step(runner, "interrupt")
                world.run_to_the_end(runner)
            world.finish()
            seen[fate] += 1


def at_random(folder, seed):
    chance = random.Random(seed)
    with World(folder / f"seed-{seed}", collects=seed % 3 == 0) as world:
        for name in (names := ["a.jsonl", "b.jsonl"][: chance.randint(1, 2)]):
            world.append(name)
        for _ in range(60):
            while len(world.runners) < 3:
                world.start()
            runner, event, hurry = chance.choice(world.runners), chance.random(), chance.choice([1, TIMEOUT])
            if event < 0.08:
                world.kill(runner)
            elif event < 0.11:
                world.step(runner, "interrupt")
            elif event < 0.22 and not world.collects:
                chance.choice([world.append, world.append, world.remove])(chance.choice(names))
            else:
                for _ in range(chance.choice([1, 2, 5, 15, 40])):
                    if runner in world.runners:
                        world.step(runner, hurry)
        for name in names:
            if not (world.jobs / name).exists():
                world.append(name)
        world.finish()
        seen["seeds"] += 1


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # errors still show
    answers.MAX_TRIES = math.inf  # these deaths are no file's fault
    folder, scenario, *numbers = Path(sys.argv[1]), *sys.argv[2:]
    if scenario == "random":
        for seed in range(*map(int, numbers)):
            print(f"seed {seed}", file=sys.stderr)
            at_random(folder, seed)
    else:
        at_every_point(folder, scenario, takes_over=bool(int(numbers[0])))
    print(json.dumps(seen))
