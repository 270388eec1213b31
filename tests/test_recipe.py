"""The commands of docs/recipe.md on the packaged example, with kills along the way, and lm-eval on its export."""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.configs import column, command, read_metrics, shardsmith

PAGE = (Path(__file__).parents[1] / "docs/recipe.md").read_text()
COMMANDS = [shlex.split(line)[1:] for line in re.search(r"(?s)```sh\n(.*?)```", PAGE)[1].splitlines()]
SHORTER = {  # as a user might edit each file, to wait less
    "stable": {"hidden: 128": "hidden: 32", "steps: 200": "steps: 40", "save_every: 50": "save_every: 10"},
    "extend": {"steps: 280": "steps: 95"},
    "chat": {"steps: 430": "steps: 104", "save_every: 10": "save_every: 3"},
}
KILLED_AFTER = {"stable": 23, "code": 43}  # inside the second stage, and before the branch's first save
TASK = """\
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: {path}}}}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{{metric: bits_per_byte}}]
"""


def kill_after(step, words, run_dir, folder):
    process = subprocess.Popen(command(*words), cwd=folder, start_new_session=True)
    while process.poll() is None and f'"step": {step},' not in (
        path.read_text() if (path := run_dir / "metrics.jsonl").exists() else ""
    ):
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL


@pytest.mark.integration
def test_a_whole_recipe(tmp_path):
    runs, outputs = tmp_path / "runs/recipe", {}
    for words in COMMANDS:
        if words[0] == "train":
            words = [*words, "cluster.devices_per_node=1"]
            if step := KILLED_AFTER.get(name := Path(words[-2]).stem.removeprefix("anneal-")):
                kill_after(step, words, runs / name, tmp_path)
        done = shardsmith(*words, *["--json"] * (words[0] != "examples"), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        outputs[words[0]] = done.stdout
        for name, changes in SHORTER.items() if words == ["examples"] else ():
            path = tmp_path / f"examples/recipe/{name}.yaml"
            for old, new in changes.items():
                path.write_text(path.read_text().replace(old, new))

    stable, code, prose, long, chat = (
        read_metrics(runs / name) for name in ("stable", "code", "prose", "long", "chat")
    )
    assert column(stable + prose + long + chat, "step") == list(range(1, 105))
    assert column(code, "step") == column(prose, "step")
    assert long[-1]["consumed_tokens"] == 64 * (20 * 12 + 70 * 24) + 5 * 6 * 256
    assert code[-1]["lr"] == pytest.approx(3e-3 / 50) and long[-1]["val_loss"] < stable[0]["loss"] - 1
    best = json.loads(outputs["compare"])["best"]
    assert (best["code"], best["prose"]) == ("runs/recipe/code", "runs/recipe/prose")
    assert json.loads(outputs["eval"])["losses"] == pytest.approx(chat[-1]["val_losses"], rel=1e-3)
    assert chat[-1]["loss"] < chat[0]["loss"] and "chat" in chat[-1]["val_losses"]
    assert json.loads(outputs["export"])["averaged_steps"] == [99, 102, 104]
    assert "assistant: " in (tmp_path / "models/recipe/chat_template.jinja").read_text()
    assert json.loads(outputs["generate"])["continuation"]

    # lm-eval begins with the end token, and our sample with a letter, so one byte in 256 is predicted from another.
    text = Path(json.__file__).read_text().encode("ascii", "ignore").decode()[:257]
    (path := tmp_path / "task.jsonl").write_text(json.dumps({"text": text[1:]}))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/local.yaml").write_text(TASK.format(path=path))
    arguments = (
        "--model hf --model_args pretrained=models/recipe --tasks tasks/local.yaml --device cpu --output_path out"
    )
    env = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *arguments.split()], cwd=tmp_path, env=env, check=True, timeout=250
    )
    theirs = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]["local"]
    (tmp_path / "text.txt").write_text(text)
    done = shardsmith("eval", "runs/recipe/chat", "text.txt", "--average", "last:3", "--json", cwd=tmp_path)
    ours = json.loads(done.stdout)
    assert theirs["bits_per_byte,none"] == pytest.approx(ours["bits_per_byte"], rel=0.02)
    assert ours["perplexity"] == pytest.approx(math.exp(ours["loss"]))
