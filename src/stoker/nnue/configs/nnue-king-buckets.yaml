# Adds king buckets to nnue-output-buckets: the square of a side's own king picks one of four sets
# of feature transformer weights. They need far more games than the demo has.
defaults: [nnue-output-buckets.yaml]
model:
  king_buckets:  # files a to d, since the board is mirrored
    - [0, 0, 1, 1]  # the side's own back rank
    - [2, 2, 2, 2]
    - [3, 3, 3, 3]
    - [3, 3, 3, 3]
    - [3, 3, 3, 3]
    - [3, 3, 3, 3]
    - [3, 3, 3, 3]
    - [3, 3, 3, 3]
