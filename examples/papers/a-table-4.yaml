# Paper A, table 4: six ways to compare a cosine with a similarity label.
name: a-table-4
tasks:
  sts:
    kind: regression
    text: [sentence1, sentence2]
    label: similarity
    train: ../data/sts-train.csv
    dev: ../data/sts-dev.csv
split: {holdout: 0}
recipe:
  encoder: google-bert/bert-base-uncased
  learning_rate: 1e-5
  batch_size: 16
  schedule: constant
  pooling: pooler
  pairs: cosine
  head_init: random
  epochs: 3
space:
  loss_scaling: [none, stretch, sigmoid, shift, labels_signed, labels_unit]
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
