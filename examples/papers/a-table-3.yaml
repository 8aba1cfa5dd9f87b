# Paper A, table 3 and the ensemble rows of table 2: an expert for each task, combined.
# `tunesemble ensemble --combiner all` prints each one's dev scores. The holdout stands in for the test set.
name: a-table-3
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
  encoder: google-bert/bert-base-uncased
  learning_rate: 1e-5
  batch_size: 16
  schedule: constant
  pooling: pooler
  pairs: concat
  head_init: random
  epochs: 3
space: {}
search:
  sampler: grid
  checkpoints: 1
  recipes:
    # The paper's experts vote on tasks that they never trained. Here only trained heads may, so each
    # expert trains all three tasks and weighs its own most.
    - {task_weights.sst: 4, perturbation.lambda: 1}
    - {task_weights.quora: 4}
    - {task_weights.sts: 4, pairs: cosine}
ensemble: {max_members: 3, combiner: expert_vote_50, cascade: false}
