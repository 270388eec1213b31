"""Our parsers, on good input that is damaged at random: they give a result or a clear error, and nothing else.

The runs are seeded. `make fuzz` makes them 50 times as long.
"""

import json
import math
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tuning import Bench, ok

from shardsmith import InputError, Measurement, RunError
from shardsmith.api.configs import review_config
from shardsmith.api.data import inspect_dataset
from shardsmith.config import hostfile
from shardsmith.config.tuning import BackendSettings
from shardsmith.data.indexed import IndexedWriter
from shardsmith.trainers.common.flags import parse_flags, respelled, value_of, with_flags, with_value
from shardsmith.trainers.common.logs import Logs, deepspeed_step, megatron_step, pattern_step

ROOT = Path(__file__).parents[2]
fuzz = settings(max_examples=int(os.environ.get("SHARDSMITH_FUZZ_EXAMPLES", 100)))

ODD_WORDS = [
    *[
        "",
        "0",
        "-1",
        "1.5",
        "1e999",
        "nan",
        "9" * 30,
        "9" * 5000,
        "²",
        "é",
        "\0",
        "null",
        "true",
        "auto",
        "x",
        "[]",
        "{}",
    ],
    *[
        "[[1]]",
        '"1"',
        "'",
        '"',
        "\\",
        "\n",
        "#",
        "=",
        ",",
        ":",
        "--",
        "--lr",
        "$",
        "${",
        "$(",
        "$((1/0))",
        "(",
        ")",
        "*",
    ],
]


@st.composite
def damaged(draw, text):
    """Words and numbers are swapped for odd ones or for each other, and stretches are cut out or repeated."""
    pieces = re.findall(r"[\w.+-]+|\W", text)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(pieces) - 1))
        how = draw(st.sampled_from(["number", "number", "odd", "swap", "cut", "repeat"]))
        numbers = [place for place, piece in enumerate(pieces) if piece[:1].isdigit()]
        if how == "number" and numbers:
            at = draw(st.sampled_from(numbers))
        if how in ("cut", "repeat"):
            end = at + draw(st.integers(1, 30))
            pieces[at:end] = pieces[at:end] * 2 if how == "repeat" else [""]
        else:
            pieces[at] = draw(st.sampled_from(pieces if how == "swap" else ODD_WORDS))
    return "".join(pieces)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


CONFIGS = {
    "flags.sh": ROOT / "tests/support/megatron.sh",
    "flagscale.yaml": ROOT / "examples/aquila/conf/train/small.yaml",
    "deepspeed.json": ROOT / "examples/deepspeed/ds_config.json",
    "native.yaml": ROOT / "examples/aquila-7b.yaml",
}


@pytest.mark.long_after(1)
@pytest.mark.parametrize("name", CONFIGS)
@fuzz
@given(data=st.data())
def test_configs(scratch, name, data):
    (path := scratch / name).write_text(data.draw(damaged(CONFIGS[name].read_text())))
    with suppress(InputError):
        assert isinstance(json.loads(json.dumps(review_config(path).config)), dict)


flag_words = st.lists(
    st.sampled_from(["--lr", "--lr=1", "--min_lr", "--min-lr=", "--fp16", "1", "-1", "a=b", "--", ""])
)


@fuzz
@given(flag_words, st.sampled_from(["lr", "min_lr", "new_flag"]), st.sampled_from(["3", "-1", "a b", None]))
def test_changing_one_flag_keeps_the_others(words, name, value):
    before = parse_flags(words)
    assert parse_flags(respelled(words)) == before
    after = parse_flags(with_flags(words, {name: value}))
    assert after.pop(name, None) == value
    assert after == {key: v for key, v in before.items() if key != name}
    if value is not None:
        assert value_of(with_value(words, f"--{name}", value), name) == value


@fuzz
@given(damaged("# rack 1\nnode-1 slots=8 type=A100\nme@10.0.0.2 slots=8 type=A100\n\n::1 slots=8 type=A100\n"))
def test_hostfiles(text):
    try:
        hosts = hostfile.parse(text, "my hosts")
    except InputError as error:
        assert "my hosts" in str(error)
    else:
        assert hosts.settings()["nodes"] == len(set(hosts.names)) and hosts.slots != 0
        assert not any(name.startswith("-") or len(name.split()) != 1 for name in hosts.names)  # ssh gets them


LOG = """ iteration 3 | elapsed time per iteration (ms): 812.5 | lm loss: 1.08E+01 | number of skipped iterations: 0 |
[Rank 0] memory (MB) | allocated: 10.5 | max allocated: 2048.25 |
[INFO] time (ms) | fwd: 10.10 | bwd: 20.20 | step: 3.30
steps: 4 loss: 9.5 iter time (s): 0.75 samples/sec: 20
step 5 took 1,234.5 s
RuntimeError: it broke
"""
READERS = [megatron_step, deepspeed_step, pattern_step(BackendSettings(step_pattern=r"took (\S+)? s"))]


@fuzz
@given(damaged(LOG), st.binary(max_size=8), st.sampled_from(READERS))
def test_logs(scratch, text, noise, read_step):
    (path := scratch / "rank-0.log").write_bytes(b"")
    logs = Logs([path], read_step)
    path.write_bytes(noise + text.encode())
    assert all(0 < step.figure < math.inf for step in logs.new_steps())
    assert logs.peak_gib is None or 0 < logs.peak_gib < math.inf


@fuzz
@given(st.dictionaries(st.integers(0, 105), st.sampled_from([0, 1, 2, 8, 127, 255]), max_size=3), st.integers(-2, 9))
def test_index_files(scratch, changes, cut):
    with IndexedWriter(prefix := scratch / "data", np.dtype("<u2")) as writer:
        writer.add(np.arange(10), np.array([1, 2, 3, 4]), np.array([False, True, False, True]))
    index = bytearray((path := prefix.with_suffix(".idx")).read_bytes())
    for place, byte in changes.items():
        index[place] = byte
    path.write_bytes(index[: cut if cut < 0 else None])
    try:
        found = inspect_dataset(prefix, None, 9, 0)
    except InputError as error:
        assert "data.idx" in str(error)
    else:  # the documents that are shown are stretches of the tokens
        assert found["documents"] >= 0
        assert all(
            one["ids"] == list(range(10))[one["ids"][0] :][: one["tokens"]] for one in found["samples"] if one["ids"]
        )


ANSWERS = defaultdict(lambda: ok(3), {1: ok(2), 2: Measurement("oom", reason="no room", log="x.log"), 3: ok(1)})


@fuzz
@given(data=st.data())
def test_journals(tmp_path_factory, data):
    """The tuner goes on from whatever the journal accepts."""
    with pytest.MonkeyPatch.context() as patch:
        bench = Bench(folder := tmp_path_factory.mktemp("journal"), patch)
        bench.tune(ANSWERS.copy())
        (path,) = folder.rglob("journal.jsonl")
        path.write_text(data.draw(damaged(re.sub(r'"started_at": [\d.]+', '"started_at": 1', path.read_text()))))
        try:
            bench.tune(ANSWERS.copy())
        except (InputError, RunError) as error:
            assert "journal.jsonl" in str(error)
