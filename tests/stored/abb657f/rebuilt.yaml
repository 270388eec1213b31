data: {paths: [docs.jsonl], tokenizer: model}
train: {steps: 4}
run: {dir: runs/rebuilt}
