"""A small job for the real torchtitan, with data and a tokenizer of its own."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from shardsmith.architecture.rules import violations
from shardsmith.planner.space import combinations, meshes, options
from support.configs import workload_of

SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B", "zero_bubble": "InterleavedZeroBubble"}
SHIM = Path(__file__).with_name("titan_on_cpu")
JOB = """\
# The smallest Llama.
[job]
dump_folder = "saved"

[model]
name = "llama3"
flavor = "debugmodel"
hf_assets_path = "tokenizer"

[lr_scheduler]
warmup_steps = 1

[training]
dataset_path = "corpus"
seq_len = 16
local_batch_size = 1  # all that fits
global_batch_size = 8
steps = 4
mixed_precision_param = "float32"

[metrics]
log_freq = 1
enable_tensorboard = true

[activation_checkpoint]
mode = "none"

[checkpoint]
enable = true

[debug]
seed = 0
"""


def any_layout(config, chance):
    work = workload_of(config)
    mesh = chance.choice(list(meshes(work, {})))
    found = [one for one in combinations(mesh, options(mesh, work, {}).values()) if not any(violations(one, work))]
    schedule = chance.choice(list(SCHEDULES))  # some have far fewer layouts than others
    found = [one for one in found if one.pp == 1 or one.schedule == schedule]
    return chance.choice(found) if found else any_layout(config, chance)


def write_job(folder):
    words = ["<s>", "</s>", *(f"w{number}" for number in range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "corpus"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    choose = random.Random(0).choices
    lines = [json.dumps({"text": " ".join(choose(words[2:], k=40))}) for _ in range(200)]
    (folder / "corpus/train.jsonl").write_text("\n".join(lines))
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"


def on_cpu(folder):
    """Overrides under which it runs here, and stays off the network."""
    env = {"PYTHONPATH": SHIM, "HF_HUB_OFFLINE": 1, "HF_DATASETS_CACHE": folder / "cache"}
    return ["cluster.device=cpu", f"backend.workdir={folder}", *(f"backend.env.{k}='{v}'" for k, v in env.items())]
