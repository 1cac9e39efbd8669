# A small network on the bundled games. docs/nnue.md says how they were made.
recipe: nnue
data: {train: demo.vf, validation: 0.05, batch_size: 8192}
model: {hidden: 64}
loss: {wdl: 0.0}
optim: {lr: 4e-3}
train: {steps: 1000}
