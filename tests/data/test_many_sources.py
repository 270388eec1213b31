"""Many sources, and stages that share them: their names, their tokens in the cache, and the work of opening them."""

from pathlib import Path

import numpy as np
import pytest
from support.orders import tiny_config
from support.vocabularies import sentences, write_documents

from shardsmith.api.data import inspect_step
from shardsmith.config.native import to_yaml
from shardsmith.config.stages import stages_of
from shardsmith.data import samples
from shardsmith.data.mixing import continued, new_order
from shardsmith.data.sources import fingerprint, prepare_sources
from shardsmith.data.validation import named_sets
from shardsmith.resolve.data import resolve_model


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(*paths, **data):
    config = resolve_model(tiny_config({"data": {"paths": list(paths), "cache_dir": "cache", **data}}))
    return prepare_sources(config), config


def cached_bytes():
    return sum(path.stat().st_size for path in Path("cache").glob("*.bin"))


def test_each_file_is_in_the_cache_once_and_reads_as_if_it_were_alone():
    files = [write_documents(f"web/{number}.jsonl", sentences(9, number)) for number in range(4)]
    Path("web/empty.jsonl").touch()
    opened(files[2], files[0])
    mixes = [(files, {}), (["web"], {}), (files[:1], {}), (files[::-1], {"weights": [1, 2, 3, 4]})]
    for paths, more in mixes:
        shared, config = opened(*paths, **more)
        apart, _ = opened(*paths, **more, cache_dir=f"apart-{len(paths)}-{len(more)}")
        assert fingerprint(shared) == fingerprint(apart)
        ours, theirs = (samples.StoredSamples(one, config, "train") for one in (shared, apart))
        assert all(np.array_equal(ours[number], theirs[number]) for number in range(300))
    text_bytes = sum(len(text) + 1 for number in range(4) for text in sentences(9, number))
    assert cached_bytes() == 2 * text_bytes


def test_a_sample_is_traced_to_its_one_file_also_after_a_stage_has_dropped_it(run_train):
    texts = {f"web/{number}.txt": f"{number}:" + "".join(sentences(1, number)) for number in range(6)}
    Path("web").mkdir()
    for name, text in texts.items():
        Path(name).write_text(text)
    later = write_documents("later.jsonl", sentences(9))
    config = tiny_config({"data": {"paths": ["web"], "stages": [{"step": 3, "paths": [later]}]}}, "run.dir=run")
    Path("job.yaml").write_text(to_yaml(config))
    foreseen = inspect_step(["job.yaml"], 1, None, None, 0)["samples"]
    run_train(config)
    assert inspect_step(["run"], 1, None, None, 0)["samples"] == foreseen
    for sample in foreseen:
        assert sample["ids"][0] == [*texts[sample["source"]].encode(), 256][sample["position"]]


def test_sources_of_one_name_are_told_apart_whenever_they_come():
    web, maths = (write_documents(f"{name}/train.jsonl", sentences(30, name)) for name in ("web", "maths"))
    order = new_order(*opened(web))
    for number, paths in enumerate([[maths], [maths], [web, maths], [web]], 1):
        sources, config = opened(*paths)
        order = continued(order, sources, config, first_sample=4 * number)
        assert [one.name for one in named_sets(order, {}, config)] == ["train", "maths/train.jsonl"]
    sources, config = opened(web, maths, names=["both", "both"])
    assert {stream.name for stream in continued(order, sources, config, 40).streams} == {"both"}


def test_a_later_stages_default_name_is_not_one_that_the_user_gave():
    data = {"paths": ["web"], "names": ["train"], "stages": [{"step": 2, "paths": ["web", "maths/train.jsonl"]}]}
    assert stages_of(tiny_config({"data": data}))[1].config.data.names == ["train", "maths/train.jsonl"]


def test_each_sources_validation_set_opens_that_source_alone(monkeypatch):
    for number in range(200):
        np.random.default_rng(number).integers(500, size=300).astype("<u2").tofile(f"{number}.bin")
    sources, config = opened(*(f"{number}.bin" for number in range(200)))
    readers = []
    reader_of = samples.reader_of
    monkeypatch.setattr(samples, "reader_of", lambda source: readers.append(source) or reader_of(source))
    assert len(named_sets(new_order(sources, config), {}, config)) == 200
    assert len(readers) <= 2 * 200
