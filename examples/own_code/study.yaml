# A metric, a head and a regulariser from the file beside this one, on the synthetic sample:
#   tunesemble run examples/own_code/study.yaml
name: own-code
plugins: [parts.py]
tasks:
  reviews:
    kind: classification
    text: [text]
    label: sentiment
    id: id
    metric: f2
    train: ../../app/sample/reviews-train.csv
    test: ../../app/sample/reviews-test.csv
recipe:
  encoder: google/bert_uncased_L-2_H-128_A-2
  head: mlp
space:
  options.hidden: [64, 256]
  regularisers.logit_decay: [0.01, 0, 0.1]
  label_smoothing: [0, 0.1]
search:
  trials: 8
