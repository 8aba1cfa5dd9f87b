# `tunesemble demo` runs this. The data is synthetic.
name: demo
tasks:
  reviews:
    kind: classification
    text: [text]
    label: sentiment
    id: id
    train: reviews-train.csv
    test: reviews-test.csv
  questions:
    kind: classification
    text: [first, second]
    label: duplicate
    id: id
    train: questions-train.csv
    test: questions-test.csv
  similarity:
    kind: regression
    text: [first, second]
    label: score
    id: id
    train: similarity-train.csv
    test: similarity-test.csv
# The sample is small, and the usual shares would leave too few rows to trust a score.
split: {dev: 0.2, holdout: 0.3}
recipe:
  encoder: google/bert_uncased_L-2_H-128_A-2
  epochs: 4
  # Every trial trains every task, since the report needs 12 trials of a task to rank the settings.
  tasks: [reviews, questions, similarity]
# Fewer settings than the default space has, so that a short search can tell which of them matter.
space:
  learning_rate: {low: 1.0e-5, high: 2.0e-3, log: true}
  pairs: [cross, cosine]
  loss_scaling: [labels_unit, stretch]
  smart.lambda: [0.0, 1.0]
  smart.epsilon: {low: 1.0e-3, high: 5.0e-3, log: true}
  bregman.ratio: [0.0, 0.1]
search:
  trials: 14
ensemble:
  max_members: 3
