# Paper B, part 2: the final model without and with its "PAL", which is a bottleneck adapter.
name: b-adapter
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
  bregman.form: euclidean
  head_init: random
  epochs: 3
space:
  adapter: [none, bottleneck]
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
