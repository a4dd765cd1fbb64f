# For jobs/train.py. All but `training` are options of `Loader`.
sample: clips:4,stride=2,count=16,random
size: 40
crop: 32
random_crop: true
keep_columns: [label]
batch_size: 8
shuffle: true
seed: 0

# What differs for the validation clips.
validation:
  sample: clips:4,stride=2
  random_crop: false
  shuffle: false

training:
  workers: 2
  gpu: false
  classes: 2
  epochs: 6
  learning_rate: 0.03
  checkpoint_steps: 10
