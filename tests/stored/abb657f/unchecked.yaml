model: {vocab: 257}
data: {paths: [arrays/, masked.parquet, splits/]}
train: {steps: 4}
run: {dir: runs/unchecked}
