"""For each JSON line of `flags` and a native `config`: what Megatron's own model, scheduler and tokenizer then do.

The model is built from Megatron's local layers on the CPU, and ours is given its weights.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import re
import sys
import traceback
from types import SimpleNamespace

import torch
from without_gpu import import_megatron, pretend_cuda

os.environ.update(RANK="0", WORLD_SIZE="1")
import_megatron()
pretend_cuda(1)

from megatron.core import num_microbatches_calculator as batches  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.common.embeddings import rotary_pos_embedding  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed  # noqa: E402
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer  # noqa: E402
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler  # noqa: E402
from megatron.training import argument_utils, arguments, training  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402

from shardsmith import load_config  # noqa: E402
from shardsmith.architecture.shape import Shape  # noqa: E402
from shardsmith.model.transformer import MicroBatch, Transformer  # noqa: E402
from shardsmith.model.weights import declared_parameters, declared_states  # noqa: E402

WITHOUT_KERNELS = [
    *("--transformer-impl", "local", "--use-cpu-initialization", "--no-persist-layer-norm", "--no-rope-fusion"),
    *("--no-masked-softmax-fusion", "--no-bias-dropout-fusion", "--no-gradient-accumulation-fusion"),
]
# A part of a tensor's name in Megatron, and in our model.
NAMES = {
    r"^decoder\.|local_experts\.": "",
    r"embedding\.word_embeddings": "embedding",
    r"embedding\.position_embeddings": "position_embedding",
    "output_layer": "output",
    "final_layernorm": "final_norm",
    "input_layernorm": "attention_norm",
    "pre_mlp_layernorm": "mlp_norm",
    "self_attention": "attention",
    "q_layernorm": "query_norm",
    "k_layernorm": "key_norm",
    r"core_attention\.softmax_offset": "sinks",
    "linear_proj": "out",
    "linear_fc2": "down",
    r"shared_experts\.gate_weight": "shared_gate.weight",
    "shared_experts": "shared",
}


def under_our_names(model, shape):
    """Return Megatron's weights by our names. It fuses Q, K and V by group of heads, and the gate with its input."""
    weights = {}
    for name, weight in model.named_parameters():
        for theirs, ours in NAMES.items():
            name = re.sub(theirs, ours, name)
        if "linear_qkv" in name:
            groups = weight.unflatten(0, (shape.kv_heads, -1, shape.head_dim))
            weights[name.replace("linear_qkv", "query")] = groups[:, :-2].flatten(0, 2)
            weights[name.replace("linear_qkv", "key")] = groups[:, -2].flatten(0, 1)
            weights[name.replace("linear_qkv", "value")] = groups[:, -1].flatten(0, 1)
        elif "linear_fc1" in name and shape.gated:
            gate, up = weight.chunk(2)
            weights[name.replace("linear_fc1", "gate")] = gate
            weights[name.replace("linear_fc1", "up")] = up
        else:
            weights[name.replace("linear_fc1", "up")] = weight
    return weights


def forward(model, tokens, shape):
    positions = torch.arange(shape.seq_len).expand_as(tokens)
    hidden_keys = torch.ones(1, 1, shape.seq_len, shape.seq_len, dtype=torch.bool).triu(1)
    return model(tokens, positions, None if shape.window else hidden_keys)  # with a window, it makes its own


@torch.no_grad()
def logits_error(theirs, shape):
    """Return the largest difference between the two models' logits, and the largest logit."""
    for weight in theirs.parameters():
        if weight.ndim == 1:  # gains of 1 and biases of 0 would hide a mistake
            weight += 0.2 * torch.randn_like(weight)
    weights = under_our_names(theirs, shape)
    ours = Transformer(shape).to_empty(device="cpu").eval()
    for module, attribute, regions in declared_parameters(ours):
        getattr(module, attribute).copy_(torch.cat([weights.pop(region.name) for region in regions]))
    assert not weights, f"our model lacks {sorted(weights)}"
    for _, state in declared_states(ours):
        state.zero_()
    tokens = torch.randint(shape.vocab, (2, shape.seq_len))
    expected = forward(theirs.eval(), tokens, shape)
    logits = ours(None, MicroBatch(tokens, torch.arange(shape.seq_len).expand_as(tokens)))
    return {"error": (logits - expected).abs().max().item(), "largest": expected.abs().max().item()}


def balancing_change(theirs, shape):
    """Return the share by which the balancing loss's gradient changes when unlike sequences share a micro batch."""
    tokens = torch.randint(16, (4, shape.seq_len)) + 16 * torch.arange(4)[:, None]
    gradients = []
    for micro_batch in (1, 4):
        theirs.zero_grad()
        MoEAuxLossAutoScaler.set_loss_scale(torch.tensor(micro_batch / 4))
        for part in tokens.split(micro_batch):
            logits = forward(theirs.train(), part, shape)
            logits.backward(torch.zeros_like(logits))
        gradients.append(theirs.decoder.layers[-1].mlp.router.weight.grad.clone())
    return ((gradients[0] - gradients[1]).norm() / gradients[0].norm()).item()


def course(job, args):
    """Return the batch and the rate of each step, as its training loop would advance them."""
    batches.destroy_num_microbatches_calculator()
    batches.init_num_microbatches_calculator(
        rank=0,
        rampup_batch_size=args.rampup_batch_size,
        global_batch_size=args.global_batch_size,
        micro_batch_size=args.micro_batch_size,
        data_parallel_size=1,
        step_batch_size_schedule=args.step_batch_size_schedule,
        seq_length=args.seq_length,
    )
    job.finalize()
    training.get_run_config = lambda: job
    training.get_args = lambda: args
    group = {}
    scheduler = training.get_optimizer_param_scheduler(SimpleNamespace(param_groups=[group]))
    sizes, rates = [], []
    for _ in range(job.train.train_iters):
        batches.update_num_microbatches(sum(sizes))
        sizes.append(batches.get_current_global_batch_size())
        rates.append(group["lr"])
        scheduler.step(sizes[-1])
    return {"batches": sizes, "rates": rates}


def answer(request):
    shape = Shape.of(load_config(request["config"]))
    sys.argv[1:] = [*request["flags"], *WITHOUT_KERNELS, "--padded-vocab-size", str(shape.vocab)]
    args = arguments.validate_args(arguments.parse_args(), {})
    model_config = argument_utils.gpt_config_from_args(args)
    job = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    found = course(job, args)
    found["eod_id"] = build_tokenizer(args).eod
    found["packs_documents"] = args.dataloader_inter_document_masking
    torch.manual_seed(0)
    model = GPTModelBuilder(model_config).build_model(ProcessGroupCollection.use_mpu_process_groups())
    found["logits"] = logits_error(model, shape)
    if shape.experts and shape.balance_loss:
        found["balancing_change"] = balancing_change(model, shape)
    return found


class TorchOnTheCpu:
    """`torch` for the rotary embedding, which names its device in a way that `pretend_cuda` cannot redirect."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *_):
        return torch.device("cpu")


rotary_pos_embedding.torch = TorchOnTheCpu()
torch.cuda.Stream.record_event = lambda stream: stream  # the experts' dispatcher waits for it
logging.disable()
parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))  # which is slow to build
arguments.add_megatron_arguments = lambda _: parser
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
model_parallel_cuda_manual_seed(0)
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            result = answer(json.loads(line))
        except (Exception, SystemExit):
            result = {"failed": traceback.format_exc()}
    print(json.dumps(result), flush=True)
