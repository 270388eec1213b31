data: {paths: [docs.jsonl], stages: [{tokens: 192, rotary_base: 500}]}
train: {steps: 6}
run: {dir: runs/staged}
