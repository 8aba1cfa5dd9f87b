# One change at a time to the default recipe: the evidence for the defaults and the default space.
name: defaults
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
recipe:
  encoder: google/bert_uncased_L-2_H-128_A-2
  head_init: random
  epochs: 3
space: {}
search:
  sampler: grid
  seeds: 3
  checkpoints: 3
  recipes:
    - {}
    - {tasks: [sst]}
    - {tasks: [quora]}
    - {tasks: [sts]}
    - {learning_rate: 1.5e-4}
    - {learning_rate: 6e-4}
    - {tasks: [sts], smart.lambda: 1, smart.epsilon: 3e-4}
    - {tasks: [sts], smart.lambda: 1, smart.epsilon: 1e-3}
    - {tasks: [sts], smart.lambda: 1, smart.epsilon: 3e-3}
    - {tasks: [sts], smart.lambda: 1, smart.epsilon: 1e-2}
    - {tasks: [sst], smart.lambda: 1, smart.epsilon: 1e-3}
    - {tasks: [sts], bregman.ratio: 1}
    - {tasks: [sst], bregman.ratio: 1}
    - {tasks: [sts], pairs: cosine}
    - {tasks: [quora], pairs: cosine}
    - {tasks: [sts], pooling: mean}
    - {tasks: [sst], pooling: mean}
    - {sampling: proportional}
