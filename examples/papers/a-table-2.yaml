# Paper A, table 2: every row that is a single model, and a plain control for the adversarial rows.
name: a-table-2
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
  batch_size: 16
  schedule: constant
  pooling: pooler
  pairs: concat
  sampling: sequential
  head_init: random
  epochs: 3
space: {}
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
  recipes:
    - {frozen: true, learning_rate: 1e-3}
    - {}
    - {tasks: [sts], pairs: cosine, cosine.loss: embedding}
    - {tasks: [sts], pairs: cosine, loss_scaling: labels_unit}
    - {tasks: [quora], pairs: cosine}
    - {tasks: [sst, sts]}
    - {tasks: [sst, sts], perturbation.lambda: 1, perturbation.epsilon: 1e-4}
    - {tasks: [sst, sts], perturbation.lambda: 1, perturbation.epsilon: 1e-1}
    # A shift this small is lost in bfloat16.
    - {tasks: [sst, sts], smart.lambda: 1, smart.epsilon: 1e-4, smart.eta: 1e-5, precision: float32}
