"""`data prepare` against the bare tokenizer, and the start of a run on 100 billion tokens.

python benchmarks/data.py TEXT [--megabytes 200] [--tokenizer openai-community/gpt2]
python benchmarks/data.py TEXT --conversations 100000   # only how preparing conversations grows with their number
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.sparse import write_sparse_corpus

DOCUMENT_CHARACTERS, BATCH, ROUNDS = 4000, 1000, 3
MESSAGE_CHARACTERS = 250
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHARDSMITH = [sys.executable, "-m", "shardsmith"]
MODEL = Path(__file__).parent / "shapes/benchmark-model.yaml"


def watched(words, until=lambda: False):
    """The command's seconds until `until` holds or it ends, and its processes' peak of proportional memory, in MiB."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*SHARDSMITH, *map(str, words)], stdout=subprocess.DEVNULL)
    while not until() and process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    seconds = time.perf_counter() - started
    assert process.wait() == 0
    return seconds, peak / 2**20


def compare_with_the_bare_tokenizer(text, megabytes, name, folder):
    cuts = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    documents = list(islice(cycle(cuts), megabytes * 10**6 // DOCUMENT_CHARACTERS))
    for file, count in (("small", len(documents) // 10), ("large", len(documents))):
        (folder / f"{file}.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in documents[:count]))
    bare, options = Tokenizer.from_pretrained(name), ["-o", folder / "tokens", "--tokenizer", name]
    _, small_peak = watched(["data", "prepare", folder / "small.jsonl", *options])
    print(f"{megabytes // 10} MB: {small_peak:.0f} MiB")
    for _ in range(ROUNDS):
        started = time.perf_counter()
        tokens = sum(
            len(one)
            for at in range(0, len(documents), BATCH)
            for one in bare.encode_batch_fast(documents[at : at + BATCH])
        )
        theirs = time.perf_counter() - started
        ours, peak = watched(["data", "prepare", folder / "large.jsonl", *options])
        rates = f"bare {tokens / theirs:,.0f} tokens/s, ours {tokens / ours:,.0f}"
        print(f"{megabytes} MB: {peak:.0f} MiB; {rates}: {theirs / ours:.2f}", flush=True)


def time_conversations(text, most, name, folder):
    """Ten conversations show the cost of starting, which the other sizes have too."""
    cuts = [text[at : at + MESSAGE_CHARACTERS] for at in range(0, len(text), MESSAGE_CHARACTERS)]
    contents = cycle(cuts)
    (folder / "chat.jinja").write_text(TEMPLATE)
    options = ["-o", folder / "chat", "--tokenizer", name, "--chat-template", folder / "chat.jinja"]
    for count in (10, most // 10, most):
        with (folder / "chat.jsonl").open("w") as file:
            for _ in range(count):
                messages = [{"role": role, "content": next(contents)} for role in ["user", "assistant"] * 2]
                print(json.dumps({"messages": messages}), file=file)
        before = cpu_seconds_of_children()
        _, peak = watched(["data", "prepare", folder / "chat.jsonl", *options])
        print(f"{count:,} conversations: {cpu_seconds_of_children() - before:.1f} CPU s, {peak:.0f} MiB", flush=True)


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_the_start(folder):
    for name, tokens in (("small", 10**7), ("huge", 10**11)):
        prefix, run = write_sparse_corpus(folder / name, tokens, document_tokens=2000), folder / f"run-{name}"
        train = ["train", MODEL, f"data.paths=[{prefix}]", "data.synthetic=false", f"run.dir={run}", "run.eval_every=0"]
        for first in (1, 20_000_001):
            if first > 1:
                move_checkpoint(run, first - 1)
            (run / "metrics.jsonl").unlink(missing_ok=True)
            seconds, peak = watched([*train, f"train.steps={first + 1}"], (run / "metrics.jsonl").exists)
            print(f"{tokens:,} tokens: step {first:,} has ended after {seconds:.1f} s, in {peak:.0f} MiB", flush=True)


def move_checkpoint(run, step):
    """As if the run had come that far."""
    from shardsmith.checkpoint import catalog

    folder = catalog.step_folder(run / "checkpoints", 2).rename(catalog.step_folder(run / "checkpoints", step))
    manifest = catalog.read_manifest(folder)
    manifest["state"] |= {"step": step, "consumed_samples": manifest["state"]["consumed_samples"] // 2 * step}
    catalog.write_manifest(folder, manifest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--conversations", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.conversations:
            time_conversations(options.text.read_text(), options.conversations, options.tokenizer, Path(folder))
            return
        time_the_start(Path(folder))
        compare_with_the_bare_tokenizer(options.text.read_text(), options.megabytes, options.tokenizer, Path(folder))


if __name__ == "__main__":
    main()
