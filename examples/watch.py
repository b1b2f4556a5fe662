"""Two runners share a folder of job files: python examples/watch.py [MODEL]"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {
    "capitals.jsonl": ["The capital of France is", "The capital of Japan is"],
    "colours.jsonl": ["Roses are", "Violets are"],
}

with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, "-m", "jaxllm", "batch", "--watch", folder, "--model", MODEL, "--temperature=0"]
    runners = [subprocess.Popen(command) for _ in range(2)]
    try:
        for name, prompts in FILES.items():
            lines = [json.dumps({"prompt": prompt, "max_tokens": 4}) + "\n" for prompt in prompts]
            Path(folder, name).write_text("".join(lines))
        for name in FILES:
            while not (results := Path(folder, "results", name)).exists():  # once it is there, it is whole
                if all(runner.poll() is not None for runner in runners):
                    sys.exit("the runners have stopped")
                time.sleep(0.1)
            for result in map(json.loads, results.read_text().splitlines()):
                print(f"{name}: {result['request']['prompt']!r} -> {result['choices'][0]['text']!r}")
    finally:
        for runner in runners:
            runner.terminate()
            runner.wait()
