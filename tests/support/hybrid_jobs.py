"""Megatron's launch lines for small hybrids."""

from shardsmith import load_config

COMMON = """--hidden-size 1024 --num-attention-heads 16 --seq-length 512 --max-position-embeddings 512
--micro-batch-size 1 --global-batch-size 128 --train-iters 100 --lr 1e-4 --bf16 --disable-bias-linear
--normalization RMSNorm --tokenizer-type NullTokenizer --vocab-size 32000 --mock-data --eval-iters 0
--eval-interval 100 --hidden-dropout 0 --attention-dropout 0"""
STACK = """--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec --squared-relu
--position-embedding-type none"""
DELTA = """--num-layers 12 --swiglu --position-embedding-type rope --attention-output-gate
--experimental-attention-variant gated_delta_net --linear-num-key-heads 4 --linear-num-value-heads 16"""
PIPED = "--pipeline-model-parallel-size 2"
HYBRIDS = {
    "stages": f"{STACK} {PIPED} --hybrid-layer-pattern M-M|*-M-|M*|-M-M --mamba-num-groups 4",
    "experts": f"{STACK} --hybrid-layer-pattern M-M*EMEM*EME/E/E --num-experts 8 --moe-ffn-hidden-size 256",
    "older": f"{STACK} {PIPED} --num-layers 8 --hybrid-override-pattern M-M*-M-M --decoder-last-pipeline-num-layers 3",
    "delta": f"{DELTA} --linear-attention-freq 4",
    "delta list": f"{DELTA} --linear-attention-freq [1]*5+[0]*2+[1]*5",
}


def hybrid_job(flags, *settings):
    script = "pretrain_mamba.py" if "--spec" in flags else "pretrain_gpt.py"
    words = f"torchrun --nnodes 2 --nproc_per_node 8 {script} {COMMON} {flags}".split()
    return load_config("cluster.hardware=h100-80gb", *settings, "--", *words)
