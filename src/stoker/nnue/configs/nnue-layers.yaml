# Adds two small layers to each head of nnue-king-buckets.
defaults: [nnue-king-buckets.yaml]
model: {layers: [16, 32]}
