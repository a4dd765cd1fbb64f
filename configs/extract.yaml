# Any flag of `raydecode extract` can stand here, and so can `manifest` and `output`.
sample: uniform:8
size: 224x224
encoding: tensor
max_errors: 100000
