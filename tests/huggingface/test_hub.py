"""Names on the hub, against a mock of it on loopback, and a config.json that gives a known model another type."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from support.agreement import job_for
from test_huggingface import one_still_step
from torch.nn import functional

from shardsmith import InputError, load_config, plan
from shardsmith.data.samples import open_samples
from shardsmith.huggingface.hub import fetch_weights
from shardsmith.trainers.exporting import export_config

JOB = {"data": {"seq_len": 8, "synthetic": True}, "train": {"global_batch": 8}}
LAYERS = {"main": 4, "early": 2}  # by revision
COMMITS = {hashlib.sha1(name.encode()).hexdigest(): name for name in LAYERS}


def files_at(revision):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    config = sizes | {"model_type": "llama", "num_hidden_layers": LAYERS[revision]}
    return {"config.json": json.dumps(config), "model.safetensors": revision, "tokenizer.json": revision}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[2:]
        name, kind, revision, file = [*parts, "", "", ""][:4]
        revision = COMMITS.get(revision, revision or "main")
        if name not in ("model", "gated"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in LAYERS:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit = hashlib.sha1(revision.encode()).hexdigest()
        files = files_at(revision)
        if kind == "tree":
            tree = [{"type": "file", "path": path, "size": len(text), "oid": commit} for path, text in files.items()]
            return self.answer(200, {}, json.dumps(tree))
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.answer(200, {}, json.dumps({"id": f"org/{name}", "sha": commit, "siblings": siblings}))
        if name == "gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        tag = hashlib.sha1(f"{revision}/{file}".encode()).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers, text=""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(text))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    server.shutdown()
    server.server_close()


def test_the_config_the_weights_and_an_export_follow_the_revision(hub):
    assert load_config(JOB, "model.from_hf=org/model").model.layers == 4
    config = load_config(JOB, "model.from_hf=org/model@early")
    assert (config.model.layers, config.data.tokenizer) == (2, "org/model@early")
    assert (fetch_weights(config.model.from_hf) / "model.safetensors").read_text() == "early"
    words = export_config(config, "megatron", Path("job.sh"))[Path("job.sh")].split()
    assert Path(words[words.index("--tokenizer-model") + 1], "tokenizer.json").read_text() == "early"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", r"gated.*huggingface.co/org/gated.*`hf auth login`.*HF_TOKEN"),
        ("org/typo", "no such model"),
        ("org/model@late", "no branch, tag or commit 'late'"),
        ("org/model@", "names no revision"),
    ],
)
def test_the_hubs_refusal_comes_with_its_remedy(hub, name, message):
    with pytest.raises(InputError, match=f"model.from_hf = '{name}' .*{message}"):
        load_config(JOB, f"model.from_hf={name}")


def test_kimi_is_planned_and_gives_the_loss_of_transformers_deepseek(run_train, corpus, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
    yarn |= {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    sizes = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 12}
    sizes |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "max_position_embeddings": 128}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
    torch.manual_seed(0)
    settings = transformers.DeepseekV3Config(**sizes, n_group=1, topk_group=1, rope_parameters=yarn)
    theirs = transformers.DeepseekV3ForCausalLM(settings).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "kimi")
    path = tmp_path / "kimi/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "kimi_k2"}))

    assert plan(load_config(JOB, f"model.from_hf={path.parent}", "cluster.hardware=h100-80gb")).best
    config = one_still_step(path.parent, corpus, tmp_path / "run", "data.tokenizer=bytes", "cluster.devices_per_node=1")
    job = job_for(config)
    rows = torch.stack([torch.from_numpy(open_samples(job.data, job.config, "train")[n]) for n in range(2)])
    expected = functional.cross_entropy(theirs(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    (line,) = run_train(config)
    assert line["loss"] == pytest.approx(expected.item(), abs=1e-4)
