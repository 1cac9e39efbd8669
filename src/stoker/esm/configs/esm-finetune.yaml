# Fine-tune ESM-2 on a table of sequences and labels:
#   stoker train esm-finetune data.train=proteins.csv
recipe: esm
seed: 0

data:
  # train: proteins.csv   # a CSV or TSV, or a list of them
  # sequences: proteins.fasta   # if the table has only ids and labels
  validation: 0.1       # a fraction, or tables; a `set` or `split` column comes first
  test: 0.0             # the same; scored once, at the end, with the best model
  # ids: {train: train.txt, validation: validation.txt, test: test.txt}
  # label_column: tm    # likewise sequence_column, id_column and split_column
  task: auto            # or classification, regression, multi_label, residue_classification, ...
  max_residues: 1022
  long: window          # or cut, or refuse
  batch_size: 16        # sequences in a step, on all processes together
  batches_per_step: 4   # more need less memory, and let more processes share a step

model:
  name: 35M             # 8M, 35M, 150M, 650M, 3B, 15B, a Hub id or a folder
  tune: 2               # this many last layers; or head, or all

optim:
  name: adamw8bit       # or adamw
  lr: 3e-4              # of the pretrained layers
  head_lr_scale: 10     # the head learns at this many times lr
  warmup: 0.1
  schedule: cosine

train:
  epochs: 3

run:
  checkpoint_minutes: 5
  bf16: false           # quicker on a recent GPU, or a CPU with AMX
