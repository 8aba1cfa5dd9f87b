# Paper B, part 2: the final model with the Euclidean distance and with KL.
name: b-divergence
tasks:
  sst:
    kind: classification
    text: [sentence]
    label: sentiment
    train: ../data/ids-sst-train.csv
    dev: ../data/ids-sst-dev.csv
  quora:
    kind: classification
    text: [sentence1, sentence2]
    label: is_duplicate
    train: ../data/quora-train.csv
    dev: ../data/quora-dev.csv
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
  batch_size: 8
  schedule: plateau
  pooling: pooler
  pairs: concat
  sampling: sequential
  dropout: 0.3
  weight_decay: 1e-4
  surgery: gem
  bregman.ratio: 0.01
  head_init: random
  epochs: 3
space:
  bregman.form: [euclidean, kl]
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
