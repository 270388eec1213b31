"""`eval` and `generate`, which ask things of a checkpoint."""

import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.api.configs import load_config
from shardsmith.api.model_export import tokenizer_of, write_model
from shardsmith.config import native
from shardsmith.config.effects import EVAL_OVERRIDE, keys_with
from shardsmith.config.layout import Layout
from shardsmith.config.names import names_of
from shardsmith.config.settings import Config
from shardsmith.config.validation import with_shape
from shardsmith.data.listing import match_held_out
from shardsmith.data.mixing import lost_held_out, relocated, with_held_out
from shardsmith.data.tokenizers import ByteTokenizer, Tokenizer, TokenizerChoice
from shardsmith.data.validation import NamedSet, further_sets, named_sets, set_of_files, sets_of_files
from shardsmith.errors import InputError
from shardsmith.files import cache_folder
from shardsmith.launch.clusters import must_queue, open_launcher, refuse_joining
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.planner.choice import choose_layout
from shardsmith.resolve.devices import placed
from shardsmith.resolve.resolving import resolve, with_layout
from shardsmith.resolve.saved import Saved, stored_at
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

_FREE = ("layout.", "cluster.", *keys_with(EVAL_OVERRIDE, Config))
_ALL = 2**62


def _config_for(stored: Config, overrides: Sequence[str], has_files: bool) -> Config:
    """On this machine, unless the overrides say where. The run's layout holds only if they say nothing of either."""
    keys = [override.key for override in map(native.as_override, overrides) if override]
    for key in [key for key in keys if not f"{key}.".startswith(_FREE)]:
        raise InputError(f"eval takes no {key}. It takes {', '.join(one.rstrip('.') for one in _FREE)}.")
    values = stored.model_dump(mode="json", exclude={"backend"})
    is_moved = any(key.startswith(("layout", "cluster", "train.global", "data.seq")) for key in keys)
    if stored.cluster.is_remote or is_moved:
        values |= {
            "layout": {},
            "tune": {},
            "cluster": {} if stored.cluster.is_remote else {"device": stored.cluster.device},
        }
    values["train"]["rampup_batch"] = None
    values["run"]["token_budget"] = None
    if has_files:  # the run's own data need not be there
        values["data"] |= {"synthetic": True, "validation_paths": {}}
    config = with_shape(
        placed(load_config(native.escaped(values), *overrides, trust_remote_code=stored._has_run_plugins))
    )
    config.data._unchecked = stored.data._unchecked
    return config


def _tokens_and_bytes(named: NamedSet, config: Config, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """Of those that are predicted. The tokens around a document count, and have no bytes."""
    data, tokens, size = config.data, 0, 0
    for number in range(named.samples.epoch_size):
        sample = named.samples[number]
        tokens += int(np.count_nonzero(sample[:-1] != data.eod_id)) if data.mask_eod_loss else len(sample) - 1
        if isinstance(tokenizer, ByteTokenizer):
            size += int(np.count_nonzero(sample[1:] < 256))
        elif tokenizer:  # after the first, so that a space before the second is kept
            marks = {data.eod_id, tokenizer.eod_id, tokenizer.bos_id}
            first, whole = (
                [one for one in part.tolist() if one not in marks and one < tokenizer.vocab]
                for part in (sample[:1], sample)
            )
            size += len(tokenizer.decode(whole).encode()) - len(tokenizer.decode(first).encode())
    return tokens, size


def _figures(loss: float, tokens: int, size: int) -> dict[str, Any]:
    bits = loss * tokens / size / math.log(2) if size else None
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_byte": bits, "tokens": tokens}


def evaluate(
    run_dir: Path,
    step: int | None = None,
    files: Sequence[str] = (),
    overrides: Sequence[str] = (),
    *,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """On the run's validation data, or on all of each of `files`. It writes nothing into the run's folder."""
    refuse_joining("eval")
    saved, stored = stored_at(RunFolder(run_dir), step, trust_remote_code)
    config = _config_for(stored, overrides, bool(files))
    if must_queue(config.cluster):
        raise config.blame("cluster.launcher", "needs an allocation. Run eval inside one, or without that key.")
    with open_launcher(config.cluster) as launcher:
        return evaluate_with(launcher, saved, config, files)


def evaluate_with(launcher: Launcher, saved: Saved, config: Config, files: Sequence[str] = ()) -> dict[str, Any]:
    config = (resolved := resolve(config, launcher)).config
    job = Job(config=with_layout(config, choose_layout(config, resolved.predictor)))
    job.parent = Parent(str(saved.run.root.resolve()), saved.step, weights_only=True)
    tokenizer = None if config.data.synthetic and not files else tokenizer_of(config, None, is_quiet=True)
    if files:
        texts = [file for match in match_held_out("eval", list(files), config.data) for file in match.texts]
        if not tokenizer and not all(file.holds_ids(config.data.text_key) for file in texts):
            raise InputError(
                f"{saved.run.root} names no tokenizer. To read text, pass the data.tokenizer= of its tokens."
            )
        named = zip(names_of(list(dict.fromkeys(files))), dict.fromkeys(files), strict=True)
        job.further = {name: set_of_files(name, [entry], config, _ALL) for name, entry in named}
        sets = sets_of_files(job.further, config)
    else:
        job.data, recipe = relocated(saved.order(config), resolved.sources), saved.manifest["identity"]["recipe"]
        if lost := lost_held_out(job.data):
            raise InputError(f"The run's validation set drew on {lost[0]}, whose tokens are gone. Name some files.")
        is_same = all(recipe[key] == config.value(key) for key in ("data.seq_len", "run.eval_batches"))
        job.data = job.data if is_same else with_held_out(job.data, config)
        job.further = further_sets(config, job.data, saved.state.get("further_samples") if is_same else None)
        if not (sets := named_sets(job.data, job.further, config)):
            raise InputError(f"{saved.run.root} has no validation data. Name some files to evaluate on.")
    log.info("Evaluating step %d of %s, with %s", saved.step, saved.run.root, Layout.of(job.config))
    request = {"job": job.model_dump(mode="json"), "only_further": bool(files)}
    found = launcher.run(f"{WORKER}:evaluate", request, config.num_devices)[0]
    sizes = {one.name: _tokens_and_bytes(one, config, tokenizer) for one in sets}
    by_name = {name: _figures(loss, *sizes[name]) for name, loss in found["val_losses"].items()}
    whole = [sizes[one.name] for one in sets if one.is_in_val_loss] or list(sizes.values())
    tokens, size = map(sum, zip(*whole, strict=True))
    loss = found["val_loss"] or sum(one["loss"] * one["tokens"] for one in by_name.values()) / tokens
    return {"step": saved.step, **_figures(loss, tokens, size), "losses": found["val_losses"], "sources": by_name}


def generate(run_dir: Path, prompt: str, step: int | None = None, **options: Any) -> dict[str, Any]:
    """Samples a continuation with transformers, from an export that is deleted afterwards."""
    with Launcher() as launcher:
        return generate_with(launcher, run_dir, prompt, step, **options)


def generate_with(
    launcher: Launcher,
    run_dir: Path,
    prompt: str,
    step: int | None = None,
    max_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    choice: TokenizerChoice | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    saved, config = stored_at(RunFolder(run_dir), step, trust_remote_code)
    if (tokenizer := tokenizer_of(config, choice, is_quiet=True)) is None:
        raise InputError(f"{run_dir} names no tokenizer. Pass the --tokenizer that made its data.")
    end = tokenizer.eod_id if config.data.eod_id is None else config.data.eod_id
    start = [tokenizer.bos_id] if config.data.bos and tokenizer.bos_id is not None else []
    given = tokenizer.encode(prompt.encode(errors="replace").decode())[0].tolist()
    if not (ids := start + given or [end] * (end is not None)) or max(ids) >= (config.model.vocab or 0):
        raise InputError("The prompt is empty, or has tokens beyond the model's vocabulary.")
    if (
        config.model.positions == "learned"
        and (max_tokens := min(max_tokens, (config.model.max_positions or 0) - len(ids))) < 1
    ):
        raise InputError(f"The prompt's {len(ids):,} tokens fill the model's {config.model.max_positions:,} positions.")
    (scratch := cache_folder()).mkdir(parents=True, exist_ok=True)  # /tmp is often too small for weights
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_model(launcher, saved, config, Path(folder), "fp32", special_ids={"eos_token_id": end})
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
        request = {"folder": folder, "ids": ids, "end": end, "vocab": tokenizer.vocab} | sampling
        new = launcher.run(f"{WORKER}:generate", request)[0]
    new = [one for one in new if one != end]
    before, whole = tokenizer.decode(given), tokenizer.decode(given + new)  # together, for the space between them
    continuation = whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)
    return {"step": saved.step, "prompt": prompt, "continuation": continuation, "ids": new}
