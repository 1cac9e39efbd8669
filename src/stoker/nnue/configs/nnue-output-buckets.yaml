# Adds output buckets to nnue-mirror: the number of pieces picks one of eight heads, so that an
# ending and an opening get different weights. An engine computes only the head that it needs.
defaults: [nnue-mirror.yaml]
model: {output_buckets: 8}
