# Two checks with bert-base: paper B's single-task SST-5 (.520) and paper A's best STS (.855).
name: anchors
tasks:
  sst:
    kind: classification
    text: [sentence]
    label: sentiment
    train: ../data/ids-sst-train.csv
    dev: ../data/ids-sst-dev.csv
  sts:
    kind: regression
    text: [sentence1, sentence2]
    label: similarity
    train: ../data/sts-train.csv
    dev: ../data/sts-dev.csv
split: {holdout: 0}
recipe:
  encoder: google-bert/bert-base-uncased
  learning_rate: 3e-5
  head_init: random
space: {}
search:
  sampler: grid
  checkpoints: 2
  recipes:
    - {tasks: [sst], epochs: 2}
    - {tasks: [sts], pairs: cosine, loss_scaling: labels_unit, epochs: 2}
