# A Qwen3.5, with three gated delta nets to one layer of attention, on 2 processes of one thread each.
# The vocabulary is small, so that the output layer has about the share of the work that it has in a large model.
model:
  {family: qwen3_5, layers: 4, hidden: 256, ffn_hidden: 768, heads: 4, kv_heads: 2, head_dim: 64, vocab: 2048,
   delta_heads: 8, delta_key_heads: 4, delta_key_dim: 64, delta_value_dim: 64}
data: {synthetic: true, seq_len: 2048}
train: {global_batch: 2, precision: bf16}
cluster: {device: cpu, devices_per_node: 2}
