# The network of Hobbes at commit e35ccd8. Copy quantised.bin to hobbes.nnue there, and build it.
# The demo's games and this length only show that it loads: give data.train and train your own.
defaults: [nnue-demo]
model:
  hidden: 768
  activation: crelu
  pairwise: true
  mirror: true
  king_buckets:
    - [0, 1, 2, 3]
    - [4, 5, 6, 7]
    - [8, 8, 9, 9]
    - [10, 10, 11, 11]
    - [12, 12, 13, 13]
    - [12, 12, 13, 13]
    - [14, 14, 15, 15]
    - [14, 14, 15, 15]
  threats: 60144
  layers: [16, 32]
  layer_activations: [crelu+csrelu, crelu]
  output_buckets: 8
  clip: 0.99
optim: {lr: 1e-3}
train: {steps: 100}
export: {layout: integer-tail}
