# Adds mirroring to nnue-demo: a side whose king is on files e to h sees the board flipped.
# A position then teaches the net about its mirror image too.
defaults: [nnue-demo.yaml]
model: {mirror: true}
