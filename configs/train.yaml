# For jobs/train.py. All but `training` are options of `read_frames`.
sample: clips:4,stride=2,count=4,random
size: 40
crop: 32
random_crop: true
keep_columns: [label]
shuffle: true
seed: 0
epochs: 24

training:
  workers: 2
  gpu: false
  classes: 2
  batch_size: 8
  learning_rate: 0.02
  checkpoint_steps: 25
