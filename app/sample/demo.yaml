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
recipe:
  encoder: google/bert_uncased_L-2_H-128_A-2
  epochs: 3
  # Every trial trains every task, since the report needs 12 trials of a task to rank the settings.
  tasks: [reviews, questions, similarity]
search:
  trials: 14
