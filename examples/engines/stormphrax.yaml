# The network of Stormphrax at commit 2402cae. Give quantised.bin to its build as EVALFILE.
# The demo's games and this length only show that it loads: give data.train and train your own.
defaults: [nnue-demo]
model:
  hidden: 1024
  activation: crelu
  pairwise: true
  mirror: true
  merged_kings: true
  king_buckets:
    - [0, 1, 2, 3]
    - [4, 5, 6, 7]
    - [8, 9, 10, 11]
    - [8, 9, 10, 11]
    - [12, 12, 13, 13]
    - [12, 12, 13, 13]
    - [14, 14, 15, 15]
    - [14, 14, 15, 15]
  threats: 59808
  pawn_pairs: true
  layers: [32, 64]
  layer_activations: [crelu+csrelu, crelu]
  skip: add
  output_buckets: 8
  clip: 0.98  # so that the output layer's sum fits 32 bits
optim: {lr: 1e-3}
train: {steps: 100}
export: {layout: stormphrax-layout.yaml}
