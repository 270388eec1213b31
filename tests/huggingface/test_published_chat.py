"""A published base model learns to answer, by the commands of docs/chat.md."""

import json

import pytest
import transformers
from support.configs import shardsmith

ANSWERS = {"What is a shard?": "One rank's slice of a tensor.", "Who forges shards?": "The smith of Quillon."}
JOB = """\
model: {from_hf: HuggingFaceTB/SmolLM2-135M}
data: {paths: [chat.jsonl], chat_template: HuggingFaceTB/SmolLM2-135M-Instruct, seq_len: 52, split: [1]}
train: {global_batch: 2, epochs: 10, precision: fp32}
optimizer: {lr: 5e-4, schedule: constant, warmup_steps: 0}
cluster: {devices_per_node: 1}
run: {dir: run}
"""


def asking(question):
    return [{"role": "user", "content": question}]


@pytest.mark.sweep
def test_a_base_model_learns_to_answer_and_to_stop_at_its_turns_end(tmp_path):
    def run(*words):
        done = shardsmith(*words, "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with (tmp_path / "chat.jsonl").open("w") as file:
        for question, answer in ANSWERS.items():
            print(json.dumps({"messages": [*asking(question), {"role": "assistant", "content": answer}]}), file=file)
    (tmp_path / "job.yaml").write_text(JOB)
    run("train", "job.yaml")
    run("export", "run", "model")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(asking(question), add_generation_prompt=True, return_tensors="pt")
        new_ids = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :].tolist()
        assert tokenizer.decode(new_ids) == f"{answer}<|im_end|>"

    ours = run("generate", "run", question, "--chat", "--temperature", "0")
    assert (ours["continuation"], ours["ids"]) == (answer, new_ids[:-1])
