# Goes after extend.yaml: end on conversations, with the loss on the answers alone, and keep checkpoints to average.
model: {rotary_base: 100000}
data:
  paths: ["${python_stdlib:}/pydoc_data/topics.py", examples/recipe/chat.jsonl]
  names: [prose, chat]
  weights: [1, 5]
  seq_len: 256
  chat_template: |-
    {% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
    {% if add_generation_prompt %}assistant: {% endif %}
train: {global_batch: 6, steps: 430}
optimizer: {lr: 2e-3}
run: {dir: runs/recipe/chat, init_from: runs/recipe/long, save_every: 10, keep_last: 3}
