# The papers' three kinds of task, on public data read straight from the Hugging Face hub.
# Untried: the project's tests read URLs from a server of their own, and never these data sets.
name: glue
tasks:
  sst5:  # Stanford Sentiment Treebank (Socher et al., 2013)
    kind: classification
    text: [text]
    label: label
    train: hf://datasets/SetFit/sst5/train.jsonl
    dev: hf://datasets/SetFit/sst5/dev.jsonl
    holdout: hf://datasets/SetFit/sst5/test.jsonl  # it has labels, so it can be scored
  qqp:  # Quora Question Pairs (Iyer, Dandekar and Csernai, 2017)
    kind: classification
    text: [question1, question2]
    label: label
    id: idx
    train: hf://datasets/nyu-mll/glue/qqp/train-00000-of-00001.parquet
    dev: hf://datasets/nyu-mll/glue/qqp/validation-00000-of-00001.parquet
  stsb:  # STS Benchmark (Cer et al., 2017)
    kind: regression
    text: [sentence1, sentence2]
    label: label
    id: idx
    train: hf://datasets/nyu-mll/glue/stsb/train-00000-of-00001.parquet
    dev: hf://datasets/nyu-mll/glue/stsb/validation-00000-of-00001.parquet
recipe:
  encoder: google-bert/bert-base-uncased
  max_rows: 40000  # an epoch would otherwise be nearly all Quora
search:
  trials: 32
