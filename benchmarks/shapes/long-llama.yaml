# A Llama whose step is mostly attention, on 2 processes of one thread each.
model: {family: llama, layers: 4, hidden: 256, ffn_hidden: 688, heads: 4, kv_heads: 2, vocab: 8192}
data: {synthetic: true, seq_len: 4096}
train: {global_batch: 2, precision: bf16}
cluster: {device: cpu, devices_per_node: 2}
