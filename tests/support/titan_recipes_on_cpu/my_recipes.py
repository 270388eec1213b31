"""A user's recipes for torchtitan 0.4.0, on the tokenizer and the corpus that `support.titan.write_job` leaves."""

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    IndexedJsonlSource,
    SingleDatasetConfig,
)
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig, override
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer


def small():
    """The smallest Llama, which saves and reports, with a micro batch of one sequence."""
    parallelism = ParallelismConfig()
    model = llama3.build_model_config("debugmodel", seq_len=16, parallelism=parallelism)
    model.local_compile_regions = []
    source = IndexedJsonlSource.Config(patterns=("corpus/train.jsonl",))
    dataset = ConcatThenSplitPackingConfig(dataset=SingleDatasetConfig(source=source, processor=TextProcessor.Config()))
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        hf_assets_path="tokenizer",
        dump_folder="saved",
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        dataloader=GrainDataLoader.Config(dataset=dataset, max_num_documents=3, shuffle=False),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=16,
            num_tokens_per_train_step=128,
            max_context_length=16,
            steps=4,
            mixed_precision_param="float32",
        ),
        activation_remat=FullActivationRematConfig(),
        metrics=MetricsProcessor.Config(log_freq=1, enable_tensorboard=True),
        checkpointer=CheckpointManager.Config(last_save_model_only=False),
        debug=DebugConfig(seed=0),
    )


def _with_model(family, flavor, **degrees):
    config = small()
    config.parallelism = ParallelismConfig(**degrees)
    config.model = family.build_model_config(flavor, seq_len=64, parallelism=config.parallelism)
    config.training = TrainingConfig(
        num_tokens_per_microbatch_per_dp_rank=128,
        num_tokens_per_train_step=4096,
        max_context_length=64,
        disable_cuda_graphs=True,
    )
    return config


def pipelined():
    return _with_model(llama3, "8B", pipeline_parallel_degree=2, num_pp_microbatches=8)


def tied():
    return _with_model(llama3, "1B", enable_sequence_parallel=False)


def experts():
    return _with_model(qwen3, "30B-A3B", expert_parallel_degree=2)


def latent():
    return _with_model(deepseek_v3, "16B")


def windowed():
    return _with_model(gpt_oss, "20b")


def half_a_sequence():
    config = small()
    config.training.num_tokens_per_microbatch_per_dp_rank = 8
    return config


@override(target=AdamW.Config)
def with_decay(optimizer, weight_decay):
    optimizer.weight_decay = weight_decay
    return optimizer
