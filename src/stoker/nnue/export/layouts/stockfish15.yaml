# The .nnue file of Stockfish 15.1. The bytes are its version and the hashes of its architecture.
arithmetic: integer-tail
shift: 7
scale: 600
model:
  hidden: 1024
  activation: crelu
  pairwise: true
  mirror: true
  mirror_side: efgh
  merged_kings: true
  king_buckets:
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
tensors:
  - bytes: 20 2f f3 7a f2 2e 10 1c
  - text: Trained with stoker.
  - bytes: b8 44 23 7f
  - {name: input.bias, type: i16, factor: 127}
  - {name: input.weight, type: i16, factor: 127, piece_order: PpNnBbRrQqK}
  - {name: psqt.weight, type: i32, factor: 600 * 16, piece_order: PpNnBbRrQqK}
  - each_bucket:
      - bytes: 4a 6a 33 63
      - {name: layers.0.bias, type: i32, factor: 127 * 64}
      - {name: layers.0.weight, type: i8, factor: 64 * 128 / 127, transpose: true}
      - {name: layers.1.bias, type: i32, factor: 127 * 64}
      - {name: layers.1.weight, type: i8, factor: 64, transpose: true, pad_inputs: 32}
      - {name: layers.2.bias, type: i32, factor: 600 * 16}
      - {name: layers.2.weight, type: i8, factor: 600 * 16 / 127, transpose: true}
