# Integers up to the first dense layer's products, and floats from its bias on.
arithmetic: float-tail
shift: 9
tensors:
  - {name: input.weight, type: i16, factor: 255}
  - {name: features.threats, type: i8, factor: 255, optional: true}
  - {name: features.pawn_pairs, type: i8, factor: 255, optional: true}
  - {name: input.bias, type: i16, factor: 255}
  - {name: layers.0.weight, type: i8, factor: 64}
  - {name: layers.0.bias, type: f32}
  - {name: layers.1.weight, type: f32}
  - {name: layers.1.bias, type: f32}
  - {name: layers.2.weight, type: f32}
  - {name: layers.2.bias, type: f32, pad_to: 64}
