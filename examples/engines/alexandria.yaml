# The network of Alexandria at commit 2ebf114. Copy quantised.bin to nn.net there, and run make.
# The demo's games and this length only show that it loads: give data.train and train your own.
defaults: [nnue-demo]
model:
  hidden: 1536
  activation: crelu
  pairwise: true
  mirror: true
  king_buckets:
    - [0, 1, 2, 3]
    - [4, 5, 6, 7]
    - [8, 9, 10, 11]
    - [8, 9, 10, 11]
    - [12, 12, 13, 13]
    - [12, 12, 13, 13]
    - [14, 14, 15, 15]
    - [14, 14, 15, 15]
  layers: [16, 32]
  layer_activations: [crelu+csrelu, screlu]
  output_buckets: 8
  # min(7, (63 - pieces) * (32 - pieces) / 225)
  output_bucket_table: 7 7 7 7 7 6 6 6 5 5 5 4 4 4 3 3 3 3 2 2 2 2 1 1 1 1 0 0 0 0 0 0 0
loss: {scale: 362}
optim: {lr: 1e-3}
train: {steps: 100}
export: {layout: alexandria-layout.yaml}
