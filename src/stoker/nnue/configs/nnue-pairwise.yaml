# Adds pairwise multiplication to nnue-layers: the two halves of each accumulator are multiplied,
# which halves the work of the next layer. The product takes the place of SCReLU's square.
defaults: [nnue-layers.yaml]
model: {pairwise: true, activation: crelu}
