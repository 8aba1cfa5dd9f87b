"""One pipeline from raw text to probabilities, timed in a fresh process. serving.py runs this.

It imports only what the pipeline needs, so it also runs in an environment that has nothing else.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def ours_torch(folder, threads):
    import tunesemble

    model = tunesemble.load(folder)
    return lambda texts: model.predict(texts).iloc[:, 2:].to_numpy()


def ours_onnx(folder, threads):
    sys.path.insert(0, folder)
    from predictor import Predictor

    return Predictor(folder, threads).predict_proba


def peer(folder, threads, engine, size):
    """Sorted by length and padded by batch. `size` 1 runs rows side by side, one thread each."""
    from concurrent.futures import ThreadPoolExecutor
    from functools import cache

    import numpy as np
    from tokenizers import Tokenizer

    tokenizer, engine = Tokenizer.from_file(f"{folder}/tokenizer.json"), cache(engine)

    def predict(texts):
        rows = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        batches = [order[start : start + size] for start in range(0, len(rows), size)]
        run = engine(1 if len(batches) > 1 else threads)

        def one(batch):
            ids, mask = np.zeros((2, len(batch), len(rows[batch[-1]])), np.int64)
            for place, row in enumerate(batch):
                ids[place, : len(rows[row])], mask[place, : len(rows[row])] = rows[row], 1
            return run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})

        if len(batches) == 1:
            return one(order)[order.argsort()]
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(one, batches)))[order.argsort()]

    return predict


def onnxruntime_peer(file, threads, size):
    import onnxruntime

    def engine(count):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]

    return peer(Path(file).parent, threads, engine, size)


def openvino_peer(file, threads, size):
    import threading

    import openvino

    def engine(count):
        streams = {"NUM_STREAMS": threads // count, "INFERENCE_NUM_THREADS": threads}
        settings = streams | {"ENABLE_HYPER_THREADING": True, "CACHE_DIR": str(Path(file).parent / "cache")}
        model, own = openvino.Core().compile_model(file, "CPU", settings), threading.local()

        def run(inputs):
            if not hasattr(own, "request"):
                own.request = model.create_infer_request()
            return own.request.infer(inputs)[0]

        return run

    return peer(Path(file).parent, threads, engine, size)


def main():
    job = json.loads(sys.argv[1])
    predict = globals()[job["pipeline"]](*job["arguments"])
    predict(["The first text."])
    result = {"first_seconds": time.time() - job["started"]}
    clock, texts = getattr(time, job["clock"]), json.loads(Path(job["texts"]).read_text())

    def seconds(rows):
        started = clock()
        result["classes"] = predict(rows).argmax(1).tolist()
        return clock() - started

    alone = sorted(seconds([text]) for text in texts[:60])
    result["one_row_ms"] = 1000 * alone[len(alone) // 2]
    seconds(texts[:80])
    result["rows_a_second"] = len(texts) / seconds(texts)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
