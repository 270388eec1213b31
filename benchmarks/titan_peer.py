"""torchtitan 0.2's own trainer, on a model of the benchmark's sizes and on its samples."""

import dataclasses
import gc
import runpy
import sys
import tempfile
from pathlib import Path

from shardsmith.architecture.shape import Shape

ON_CPU = Path(__file__).parents[1] / "tests/support/titan_on_cpu/sitecustomize.py"
FAMILIES = ("llama", "mixtral")


def _train_spec(config, setting):
    """Its Llama, or for a Mixtral its Qwen3 without the norms of queries and keys. That has no balancing loss."""
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.moe import MoEArgs

    shape = Shape.of(config)
    sizes = {"dim": shape.hidden, "n_layers": shape.layers, "n_heads": shape.heads, "n_kv_heads": shape.kv_heads}
    sizes |= {"vocab_size": shape.vocab, "max_seq_len": shape.seq_len}
    if shape.experts:
        routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False, "top_k": shape.top_k}
        grouped = setting["experts"] == "grouped_mm"
        experts = MoEArgs(shape.experts, 0, use_grouped_mm=grouped, load_balance_coeff=None, **routing)
        sizes |= {"head_dim": shape.head_dim, "moe_inter_dim": shape.ffn_hidden, "moe_args": experts}
        family, arguments = qwen3, qwen3.Qwen3ModelArgs(**sizes, qk_norm=False, moe_enabled=True)
    else:  # it rounds a width of its own up to the multiple, so that width is made the smaller
        sizes |= {"multiple_of": shape.ffn_hidden, "ffn_dim_multiplier": 1 / shape.hidden}
        family, arguments = llama3, llama3.TransformerModelArgs(**sizes)
    no_data = {"build_dataloader_fn": None, "build_tokenizer_fn": None, "state_dict_adapter": None}
    return dataclasses.replace(family.get_train_spec(), model_args={"benchmark": arguments}, **no_data)


def _job(config, name, setting):
    from torchtitan.config import JobConfig

    job = JobConfig()
    job.job.dump_folder, job.model.name, job.model.flavor = tempfile.gettempdir(), name, "benchmark"
    job.training.seq_len, job.training.max_norm = config.data.seq_len, config.train.clip_grad
    job.training.local_batch_size = config.layout.micro_batch
    job.training.global_batch_size = config.train.global_batch
    job.training.mixed_precision_param = {"bf16": "bfloat16", "fp32": "float32"}[config.train.precision]
    job.optimizer.lr, job.optimizer.implementation = config.optimizer.lr, "fused"
    job.activation_checkpoint.mode, job.compile.enable = "none", setting["compile"]
    job.parallelism.fsdp_reshard_after_forward = "always" if setting["zero"] == 3 else "never"
    job.parallelism.expert_parallel_degree = config.layout.ep
    job.parallelism.tensor_parallel_degree = config.layout.tp
    if setting["zero"] == 0:
        job.parallelism.data_parallel_replicate_degree = config.layout.dp
    return job


def titan_trainer(config, setting):
    """Its `train_step` then leaves the last pass's loss in `loss`, and logs nothing."""
    if config.cluster.device == "cpu" and "torchtitan" not in sys.modules:
        shim = runpy.run_path(ON_CPU)
        shim["as_an_accelerator"]()
        shim["without_triton"]()
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    class Watched(Trainer):
        def forward_backward_step(self, **batch):
            self.loss = super().forward_backward_step(**batch)
            return self.loss

    register_train_spec(name := str(setting), _train_spec(config, setting))
    trainer = Watched(_job(config, name, setting))
    trainer.metrics_processor.should_log = lambda step: False
    gc.enable()  # it has turned that off, for every side in this process
    weights = sum(weight.numel() for weight in trainer.model_parts[0].parameters())
    assert weights == Shape.of(config).num_parameters, "torchtitan has built another model than the benchmark's"
    return trainer
