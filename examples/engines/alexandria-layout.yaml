# Alexandria's QuantisedNetwork. It is the bundled float-tail, with a shift of 10.
arithmetic: float-tail
shift: 10
tensors:
  - {name: input.weight, type: i16, factor: 255}
  - {name: input.bias, type: i16, factor: 255}
  - {name: layers.0.weight, type: i8, factor: 64}
  - {name: layers.0.bias, type: f32}
  - {name: layers.1.weight, type: f32}
  - {name: layers.1.bias, type: f32}
  - {name: layers.2.weight, type: f32}
  - {name: layers.2.bias, type: f32, pad_to: 64}
