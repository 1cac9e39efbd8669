# Stormphrax's NetworkHeader and LoadedNetwork. Its build doesn't reorder the dense layers.
arithmetic: integer-tail
shift: 9
tensors:
  - bytes: 43 42 4e 46 01 00  # CBNF, version 1
  - bytes: 0e 00 00 05 00     # mirrored, merged kings and pairwise; dual with a skip; crelu
  - bytes: 00 04 90 08 00     # 1024 neurons; threats and 16 king buckets; 8 heads; no name
    pad_to: 64
  - {name: input.weight, type: i16, factor: 255}
  - {name: features.pawn_pairs, type: i8, factor: 255}
  - {name: features.threats, type: i8, factor: 255}
  - {name: input.bias, type: i16, factor: 255}
  - {name: layers.0.weight, type: i8, factor: 128 * 256^2 / 255^2, interleave: 4}
  - {name: layers.0.bias, type: i32, factor: 64^2}
  - {name: layers.1.weight, type: i32, factor: 64, interleave: 1}
  - {name: layers.1.bias, type: i32, factor: 64^3}
  - {name: layers.2.weight, type: i32, factor: 64, transpose: true}
  - {name: layers.2.bias, type: i32, factor: 64^4}
