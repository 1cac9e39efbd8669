# Integers throughout. Each later layer's sums are 64 times as fine as its inputs.
arithmetic: integer-tail
shift: 9
tensors:
  - {name: input.weight, type: i16, factor: 255}
  - {name: features.threats, type: i8, factor: 255, optional: true}
  - {name: features.pawn_pairs, type: i8, factor: 255, optional: true}
  - {name: input.bias, type: i16, factor: 255}
  - {name: layers.0.weight, type: i8, factor: 128 * 256^2 / 255^2}  # so that a shift gives 64ths
  - {name: layers.0.bias, type: i32, factor: 64}
  - {name: layers.1.weight, type: i32, factor: 64}
  - {name: layers.1.bias, type: i32, factor: 64^3}
  - {name: layers.2.weight, type: i32, factor: 64}
  - {name: layers.2.bias, type: i32, factor: 64^4, pad_to: 64}
