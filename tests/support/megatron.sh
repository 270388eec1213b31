#!/bin/bash
# A launch script in the usual style.
export CUDA_DEVICE_MAX_CONNECTIONS=1
export WANDB_API_KEY=0123-secret-4567
GPUS_PER_NODE=8
TP=${TP:-2}

MODEL_ARGS=(
    --num-layers 24
    --hidden-size 1024   # the width
    --num-attention-heads 16
    --seq-length 1024 --max-position-embeddings 1024
)
TRAINING_ARGS="--micro-batch-size 4 --global-batch-size 64 \
    --train-iters 500000 --lr 1.5e-4 --min-lr=1.0e-5 --lr-decay-style cosine \
    --lr-decay-iters 320000 --lr-warmup-fraction .01 --fp16"

torchrun --nproc_per_node $GPUS_PER_NODE --nnodes 1 pretrain_gpt.py \
    ${MODEL_ARGS[@]} $TRAINING_ARGS \
    --tensor-model-parallel-size $TP --sequence-parallel \
    --data-path 0.7 "data/web text" 0.3 data/books --split 949,50,1 \
    --tokenizer-type GPT2BPETokenizer --vocab-file gpt2-vocab.json --merge-file gpt2-merges.txt \
    --save checkpoints --load checkpoints --save-interval 10000 --log-interval 100 2>&1 | tee train.log
