"""Chess training data, from files to shuffled samples. Nothing here imports torch.

`paths` finds the inputs, `files` measures them, `blocks` cuts them into pieces that decode by
themselves, and `decoding` hands those to C. `positions` streams the result in file order, for the
data tools. For training, `plan` deals blocks into windows, `windows` decodes them ahead, `source`
shuffles each, and `stream` makes the batches.
"""
