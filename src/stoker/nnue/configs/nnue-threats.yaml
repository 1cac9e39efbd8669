# Adds threat inputs and a dual activation to nnue-pairwise, and writes the first dense layer in
# 8 bits, as most strong engines have it. Training clips each tensor to what that layout can store.
defaults: [nnue-pairwise.yaml]
model:
  threats: 60144
  layer_activations: [crelu+csrelu, crelu]
  clip: 0.99
optim: {lr: 3e-3}
export: {layout: integer-tail}
