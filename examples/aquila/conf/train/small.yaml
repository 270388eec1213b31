system:
  tensor_model_parallel_size: 2
  sequence_parallel: true
  use_distributed_optimizer: true

model:
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  seq_length: 128
  max_position_embeddings: 128
  position_embedding_type: rope
  normalization: RMSNorm
  swiglu: true
  multiple_of: 32
  disable_bias_linear: true
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0.0
  attention_dropout: 0.0
  micro_batch_size: 2
  global_batch_size: 16
  train_samples: 960
  eval_iters: 2
  optimizer:
    adam_beta2: 0.95
    weight_decay: 0.1
    lr_scheduler:
      lr: 3.0e-3
      min_lr: 3.0e-4
      lr_warmup_samples: 160
      lr_decay_style: cosine

data:
  data_path: ${python_stdlib:}/[a-f]*.py  # text that every machine has, read as bytes
  split: 98,2
  tokenizer:
    vocab_size: 257
