"""A server in a process of its own, for benchmarks and tests."""

import re
import subprocess
import sys
import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Server:
    """Starts on free loopback ports, and returns once they are open. `log` collects its standard error."""

    def __init__(self, *arguments, module="jaxllm.serve", env=None, enter=()):
        command = [*enter, sys.executable, "-m", module, "--port", "0", "--http-port", "0", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
        self.log = []
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.address, self.url = self.wait_for(r"gRPC on ([^,\s]+)(?:, HTTP on (\S+))?").groups()

    def wait_for(self, pattern, timeout=580):
        """The first match in the log."""

        def find():
            return next(filter(None, (re.search(pattern, line) for line in self.log)), None)

        with self._changed:
            self._changed.wait_for(lambda: self._ended or find(), timeout)
            if match := find():
                return match
        self.stop()
        raise RuntimeError(f"the server never logged {pattern!r}:\n{''.join(self.log[-30:])}")

    def ready(self):
        self.wait_for("ready: ")
        return self

    def metrics(self):
        """Values by name, summed over labels."""
        values = {}
        for family in text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text):
            for sample in family.samples:
                values[sample.name] = values.get(sample.name, 0) + sample.value
        return values

    def wait(self):
        """The exit status, once the whole log is in."""
        self._reader.join(120)
        return self.process.wait(120)

    def stop(self):
        self.process.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                with self._changed:
                    self.log.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()
