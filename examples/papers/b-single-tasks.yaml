# Paper B, part 1: each sentiment task alone, frozen and fine-tuned.
name: b-single-tasks
tasks:
  sst:
    kind: classification
    text: [sentence]
    label: sentiment
    train: ../data/ids-sst-train.csv
    dev: ../data/ids-sst-dev.csv
  cfimdb:
    kind: classification
    text: [sentence]
    label: sentiment
    train: ../data/ids-cfimdb-train.csv
    dev: ../data/ids-cfimdb-dev.csv
split: {holdout: 0}
recipe:
  encoder: google-bert/bert-base-uncased
  learning_rate: 1e-5
  batch_size: 8
  schedule: constant
  pooling: pooler
  max_length: 512
  head_init: random
space: {}
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
  recipes:
    - {tasks: [sst], frozen: true, learning_rate: 1e-3, epochs: 10}
    - {tasks: [cfimdb], frozen: true, learning_rate: 1e-3, epochs: 10}
    - {tasks: [sst]}
    - {tasks: [cfimdb]}
