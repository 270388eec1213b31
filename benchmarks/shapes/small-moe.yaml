# A Mixtral with 8 experts, of which a token takes 2, on 2 processes of one thread each.
model: {family: mixtral, layers: 4, hidden: 256, ffn_hidden: 512, heads: 8, kv_heads: 4, vocab: 8192}
data: {synthetic: true, seq_len: 256}
train: {global_batch: 16, precision: bf16}
cluster: {device: cpu, devices_per_node: 2}
