"""Small jobs on transformers' Trainer, written as its users write them."""

import json
import random

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}
LONGEST = 120  # the tokens of the one long sample, which no trial's own steps reach

# Each forward pass leaves its shape in shapes.txt. The first of the two slots makes `args`, and the second may change
# the model.
_SCRIPT = """
import json, shutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments, set_seed

{arguments}
if args.should_save:
    shutil.rmtree(args.output_dir, ignore_errors=True)
set_seed(1)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))
{changes}
rows = [json.loads(line) for line in open("train.jsonl")]

def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return dict(input_ids=labels.clamp(min=0), labels=labels)

def note_shape(module, inputs):
    with open("shapes.txt", "a") as file:
        print(*inputs[0].shape, file=file)

model.get_input_embeddings().register_forward_pre_hook(note_shape)
trainer = Trainer(model, args, data_collator=collate, train_dataset=rows, eval_dataset=rows[:2])
try:
    trainer.train()
finally:
    trainer.save_model("final")
trainer.save_state()
"""
_ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 8,
    "max_steps": 6,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_steps": 3,
    "train_sampling_strategy": "sequential",
}
FLAGS = [word for name, value in _ARGUMENTS.items() for word in (f"--{name}", str(value))]
FROM_FLAGS = "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
IN_CODE = f"args = TrainingArguments(**{_ARGUMENTS})"


def write_job(folder, arguments=FROM_FLAGS, changes="", model=LLAMA):
    """Write train.py, a model's config, and samples of unequal lengths, whose last is the longest."""
    (folder / "model").mkdir(parents=True)
    (folder / "model/config.json").write_text(json.dumps(model))
    (folder / "train.py").write_text(_SCRIPT.format(arguments=arguments, changes=changes))
    generator = random.Random(0)
    lengths = [*(generator.randint(4, 24) for _ in range(127)), LONGEST]
    rows = [{"input_ids": generator.choices(range(2, 20), k=length)} for length in lengths]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_pretrained(folder):
    """Add weights and a tokenizer to the job's model, and put its samples in a folder, as `trl sft` needs them."""
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "model")).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "train.jsonl").rename(folder / "data/train.jsonl")
