"""FlagScale's command line: `python run.py --config-path DIR --config-name NAME action=auto_tune`.

It is `shardsmith run`. Where Shardsmith is not installed, it uses this checkout's .venv, which it first creates.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent

if __name__ == "__main__":
    python = sys.executable
    if not all(map(importlib.util.find_spec, ("shardsmith", "omegaconf", "typer"))):
        subprocess.run(["make", "--silent", f"PYTHON={python}", ".venv/.base"], cwd=ROOT, stdout=sys.stderr, check=True)
        python = str(ROOT / ".venv/bin/python")
    os.execv(python, [python, "-m", "shardsmith", "run", *sys.argv[1:]])
