model: {vocab: 257}
train: {steps: 4}
data: {paths: [arrays/, masked.parquet, splits/], validation_paths: [answers.parquet]}
run: {dir: runs/unchecked}
