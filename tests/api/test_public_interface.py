"""The names in `shardsmith.__all__`: their types, and the forms in which the verbs take a config or a run."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import shardsmith
from shardsmith import AnyConfig, Config, InputError, load_config

ROOT = Path(__file__).parents[2]
VERBS = ["load_config", "plan", "train", "tune", "rehearse", "submit", "evaluate", "generate", "export"]

JOB = """
model: {layers: 1, hidden: 16, heads: 2, vocab: 257}
data: {synthetic: true, seq_len: 8}
train: {global_batch: 2, steps: 2}
cluster: {launcher: slurm, device: cpu}
run: {dir: runs/job}
"""

RIGHT_PROGRAM = """
from pathlib import Path
from typing import assert_type

import shardsmith
from shardsmith import AnyConfig, Config, load_config

assert_type(shardsmith.__version__, str)
assert_type(load_config("job.yaml", "train.steps=2", needs_model=True).model.hidden, int)
config = load_config(Path("job.yaml"))
assert_type(config, AnyConfig)
if isinstance(config, Config):
    assert_type(config.model.hidden, int)

assert_type(shardsmith.plan("job.yaml", top=3), shardsmith.Plan)
assert_type(shardsmith.tune(Path("job.yaml")), shardsmith.TuneResult)
assert_type(shardsmith.train(shardsmith.tune(config).best), shardsmith.TrainResult)
assert_type(shardsmith.submit("job.yaml", "tune", "--train"), shardsmith.Submission)
assert_type(shardsmith.rehearse(config)["peak_gib"], float)
assert_type(shardsmith.evaluate("runs/job", files=[Path("a.txt"), "b.txt"])["loss"], float)
assert_type(shardsmith.generate(config, "Once", max_tokens=5, tokenizer="gpt2")["continuation"], str)
assert_type(shardsmith.export(Path("runs/job"), "model", precision="bf16")["step"], int)
"""

WRONG_PROGRAM = """
import shardsmith

shardsmith.trian(1)  # refused: attr-defined
shardsmith.train(1, nonsense=2)  # refused: arg-type call-arg
shardsmith.generate("runs/job", "Once", temprature=0)  # refused: call-arg
shardsmith.evaluate("runs/job")["los"]  # refused: typeddict-item
shardsmith.export("runs/job", "model", precision="int4")  # refused: arg-type
shardsmith.load_config("job.yaml").model  # refused: attr-defined
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(JOB)
    return Path("job.yaml")


@pytest.mark.long
def test_mypy_accepts_a_right_program_and_refuses_each_line_of_a_wrong_one(tmp_path):
    (tmp_path / "right.py").write_text(RIGHT_PROGRAM)
    (tmp_path / "wrong.py").write_text(WRONG_PROGRAM)
    # Naming `src` from the root, as `make lint` does, lets the two share mypy's cache.
    command = [sys.executable, "-m", "mypy", "src", tmp_path / "right.py", tmp_path / "wrong.py"]
    mypy = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    expected = set()
    for number, line in enumerate(WRONG_PROGRAM.splitlines(), start=1):
        expected.update(("wrong", str(number), code) for code in line.partition("# refused:")[2].split())
    errors = re.findall(r"(?m)\b(right|wrong)\.py:(\d+): error: .*\[([\w-]+)\]$", mypy.stdout)
    assert set(errors) == expected, mypy.stdout + mypy.stderr


def test_type_checkers_and_programs_see_the_same_names():
    tree = ast.parse(inspect.getsource(shardsmith))
    for_type_checkers = next(node for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in for_type_checkers.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: node.module for node in imports for alias in node.names}
    assert {*modules, "__version__"} == set(shardsmith.__all__) <= set(dir(shardsmith))
    assert {name: getattr(shardsmith, name).__module__ for name in modules} == modules
    assert shardsmith.__version__ == version("shardsmith")
    assert not hasattr(shardsmith, "trian")


def test_importing_the_package_imports_nothing_else_of_it():
    code = "import sys, shardsmith; print([name for name in sys.modules if name.startswith('shardsmith.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_wheel_says_that_it_is_typed_and_has_the_recipes_conversations():
    from hatchling.builders.wheel import WheelBuilder

    files = WheelBuilder(str(ROOT)).recurse_included_files()
    assert {"shardsmith/py.typed", "shardsmith/examples/recipe/chat.jsonl"} <= {
        file.distribution_path for file in files
    }


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_names_all_its_options(verb):
    parameters = inspect.signature(getattr(shardsmith, verb)).parameters.values()
    assert not [parameter for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD]


def test_needs_model_refuses_a_config_without_one(job):
    assert isinstance(load_config(job, needs_model=True), Config)
    script = {"train": {"global_batch": 2}, "backend": {"kind": "deepspeed", "entrypoint": "train.py"}}
    assert type(load_config(script)) is AnyConfig
    with pytest.raises(InputError, match=r"model\.hidden"):
        load_config(script, needs_model=True)


def test_submit_takes_a_path_a_string_or_a_config(job):
    scripts = {shardsmith.submit(form, "tune", dry_run=True).script for form in (job, str(job), load_config(job))}
    assert len(scripts) == 1
    assert "runs/job/slurm/config.yaml" in scripts.pop()


def test_a_submitted_job_reads_another_trainers_file_again(job):
    Path("pretrain.sh").write_text(
        "torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 1 --hidden-size 16 --num-attention-heads 2"
        " --seq-length 8 --max-position-embeddings 8 --micro-batch-size 1 --global-batch-size 2 --train-iters 2"
        " --lr 0.001 --mock-data\n"
    )
    assert "tune pretrain.sh" in shardsmith.submit("pretrain.sh", "tune", dry_run=True).script


@pytest.mark.parametrize("as_form", [Path, str, lambda folder: load_config("job.yaml", f"run.dir={folder}")])
def test_a_run_is_a_path_a_string_or_a_config(job, as_form):
    run = as_form("runs/other")
    no_checkpoint = "^runs/other has no checkpoints"
    with pytest.raises(InputError, match=no_checkpoint):
        shardsmith.evaluate(run)
    with pytest.raises(InputError, match=no_checkpoint):
        shardsmith.generate(run, "Once")
    with pytest.raises(InputError, match=no_checkpoint):
        shardsmith.export(run, "model")


def test_a_tokenizer_is_named_by_a_string(job):
    shutil.copytree(ROOT / "tests/stored/139b5f9/runs/blend", "runs/blend")
    Path("broken.json").write_text("not a tokenizer")
    with pytest.raises(InputError, match=r"broken\.json"):
        shardsmith.export("runs/blend", "model", tokenizer="broken.json")
    with pytest.raises(InputError, match=r"broken\.json"):
        shardsmith.generate("runs/blend", "Once", tokenizer="broken.json")
