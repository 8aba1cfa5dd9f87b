# The three tasks of Stanford's CS224N default project. Put the course's files in examples/data/.
name: cs224n
tasks:
  sst:
    kind: classification
    text: [sentence]
    label: sentiment
    id: id
    train: data/ids-sst-train.csv
    dev: data/ids-sst-dev.csv
    test: data/ids-sst-test-student.csv
  quora:
    kind: classification
    text: [sentence1, sentence2]
    label: is_duplicate
    id: id
    train: data/quora-train.csv
    dev: data/quora-dev.csv
    test: data/quora-test-student.csv
  sts:
    kind: regression
    text: [sentence1, sentence2]
    label: similarity
    id: id
    train: data/sts-train.csv
    dev: data/sts-dev.csv
    test: data/sts-test-student.csv
recipe:
  encoder: google-bert/bert-base-uncased
search:
  trials: 32
