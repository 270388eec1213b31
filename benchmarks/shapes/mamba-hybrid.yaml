# A Nemotron-H, with Mamba-2 layers, MLPs and one layer of attention, on 2 processes of one thread each.
# The vocabulary is small, so that the output layer has about the share of the work that it has in a large model.
model:
  {family: nemotron_h, layers: 7, hidden: 256, ffn_hidden: 1024, heads: 4, kv_heads: 2, head_dim: 64, vocab: 2048,
   layer_types: [mamba2+none, none+mlp, mamba2+none, attention+none, none+mlp, mamba2+none, none+mlp],
   experts: 0, top_k: 0, mamba_heads: 8, mamba_groups: 1, mamba_head_dim: 64, mamba_state_dim: 128}
data: {synthetic: true, seq_len: 2048}
train: {global_batch: 2, precision: bf16}
cluster: {device: cpu, devices_per_node: 2}
