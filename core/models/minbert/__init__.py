"""Our own BERT, on packed batches."""
