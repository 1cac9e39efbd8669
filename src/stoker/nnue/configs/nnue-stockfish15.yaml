# The network of Stockfish 15.1, which loads the export with: setoption name EvalFile value PATH
# The loss suits scores in Stockfish's internal units, as binpacks have them. docs/nnue-engines.md
# has the settings for centipawns. The demo's games only show that it runs.
recipe: nnue
data:
  train: demo.vf
  validation: 0.05
  validation_positions: 16384
  filter: {min_ply: 0}
model:
  hidden: 1024
  activation: crelu
  pairwise: true
  mirror: true
  mirror_side: efgh
  merged_kings: true
  king_buckets:  # files a to d, from the side's own back rank; e to h are their mirror images
    - [28, 29, 30, 31]
    - [24, 25, 26, 27]
    - [20, 21, 22, 23]
    - [16, 17, 18, 19]
    - [12, 13, 14, 15]
    - [8, 9, 10, 11]
    - [4, 5, 6, 7]
    - [0, 1, 2, 3]
  layers: [15, 32]
  layer_activations: [csrelu+crelu, crelu]
  skip: neuron
  psqt: true
  output_buckets: 8
  output_bucket_table: 0 0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3 4 4 4 4 5 5 5 5 6 6 6 6 7 7 7 7
  clip: null  # the layout's own limits are enough
loss: {wdl: 0.0, scale: 600, power: 2.5, win_rate_model: true}
optim: {lr: 1e-3, weight_decay: 0}
train: {steps: 100}
export: {layout: stockfish15}
