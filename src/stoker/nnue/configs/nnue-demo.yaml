# A small network on the bundled games. docs/nnue.md says how they were made.
# They are few, so the net is narrow, the weight decay strong, and the target the score alone.
recipe: nnue
data:
  train: demo.vf
  validation: 0.05
  batch_size: 8192
  filter: {min_ply: 0}  # the games start after their random moves
model: {hidden: 32}
loss: {wdl: 0.0}
optim: {lr: 1e-2, weight_decay: 0.5}
train: {steps: 1000}
