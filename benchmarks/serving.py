"""Each form of one model beside tuned ONNX Runtime and OpenVINO pipelines, from raw text.

    python benchmarks/serving.py STUDY --onnxruntime ENV --openvino ENV --work DIR

STUDY's export must be one BERT with mean pooling, for one classification task. Each ENV is a virtual
environment with NumPy, tokenizers and that runtime alone; install openvino with --no-deps, which leaves out
its telemetry. DIR keeps the converted models for the next run.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def prepare(study, work, rows):
    """The peers get the member's weights in transformers' BERT, through onnxruntime's own tools."""
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from tokenizers import Tokenizer

    import tunesemble
    from tunesemble.core.store.folder import StudyFolder
    from tunesemble.ensembling.convert.onnx_folder import float32_model
    from tunesemble.ensembling.convert.transformers_folder import as_bert

    export = tunesemble.load(study)
    (member,), (task,) = export.members.values(), export.tasks
    for name in ("onnx", "int8"):
        if not (work / name).exists():
            options = {"int8": True, "max_loss": 1} if name == "int8" else {}
            result = tunesemble.convert(study, "onnx", out=work / name, **options)
            (work / f"{name}.json").write_text(json.dumps(result["tasks"][task]))
    model, shape = float32_model(member), member.spec.architecture

    class Stock(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = as_bert(model, "first", torch.empty(0), {}).bert, model.head(0).dense

        def forward(self, ids, mask, segments):
            """Attention is spelled as the optimiser expects. It no longer recognises transformers' own."""
            bias, size = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0, shape.width // shape.heads
            hidden = self.bert.embeddings(ids, segments)
            for layer in self.bert.encoder.layer:
                own = layer.attention.self
                query, key, value = (
                    x.view(*x.size()[:-1], shape.heads, size).permute(0, 2, 1, 3)
                    for x in (own.query(hidden), own.key(hidden), own.value(hidden))
                )
                weights = (query @ key.transpose(-1, -2) / size**0.5 + bias).softmax(-1)
                context = (weights @ value).permute(0, 2, 1, 3).contiguous()
                hidden = layer.attention.output(context.view(*context.size()[:-2], shape.width), hidden)
                hidden = layer.output(layer.intermediate(hidden), hidden)
            return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).softmax(1)

    names, plain = ["input_ids", "attention_mask", "token_type_ids"], str(work / "plain.onnx")
    axes = {name: {0: "rows", 1: "length"} for name in names}
    with torch.no_grad():
        sample = tuple(torch.ones(2, 9, dtype=torch.int64) for _ in names)
        torch.onnx.export(
            Stock().eval(),
            sample,
            plain,
            input_names=names,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    fused = optimize_model(plain, "bert", shape.heads, shape.width)
    assert fused.get_fused_operator_statistics()["Attention"] == shape.layers, "the peer is not fully fused"
    fused.save_model_to_file(str(work / "fused.onnx"))
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(
        work / "fused.onnx", work / "int8.onnx", per_channel=True, reduce_range=True, extra_options=types
    )
    tokenizer = Tokenizer.from_str(member.tokenizer.backend.to_str())
    tokenizer.enable_truncation(member.spec.recipe.max_length)
    tokenizer.save(str(work / "tokenizer.json"))
    texts = StudyFolder(study).examples(task, "train")["text_a"][:rows].tolist()
    (work / "texts.json").write_text(json.dumps(texts))


def megabytes(environment):
    files = (file for site in environment.glob("lib/*/site-packages") for file in site.rglob("*"))
    return round(sum(f.stat().st_size for f in files if f.is_file() and f.suffix != ".pyc") / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    for name in ("--onnxruntime", "--openvino", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument(
        "--environment", type=Path, default=Path(sys.prefix), help="tunesemble's, for its size"
    )
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    parser.add_argument("--out", type=Path, default=HERE / "results/serving.json")
    given = parser.parse_args()
    work, threads = given.work, 1 if given.cpu_time else os.process_cpu_count()
    if not (work / "texts.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        prepare(given.study, work, given.rows)

    def measure(environment, pipeline, file, *more):
        job = {
            "pipeline": pipeline,
            "arguments": [str(file), threads, *more],
            "texts": str(work / "texts.json"),
        }
        job |= {"clock": "process_time" if given.cpu_time else "perf_counter", "started": time.time()}
        python = sys.executable if pipeline == "ours_torch" else environment / "bin/python"
        counts = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads))
        command = [python, HERE / "serving_pipelines.py", json.dumps(job)]
        return json.loads(subprocess.check_output(command, env=os.environ | counts))

    # Each round gives a peer another batch size. Every figure is the best of its rounds.
    pipelines = {
        "export": (given.environment, "ours_torch", given.study),
        "onnx": (given.onnxruntime, "ours_onnx", work / "onnx"),
        "onnx_int8": (given.onnxruntime, "ours_onnx", work / "int8"),
        "peer_onnxruntime": (given.onnxruntime, "onnxruntime_peer", work / "fused.onnx"),
        "peer_onnxruntime_int8": (given.onnxruntime, "onnxruntime_peer", work / "int8.onnx"),
        "peer_openvino": (given.openvino, "openvino_peer", work / "plain.onnx"),
    }
    runs = {name: [] for name in pipelines}
    for size in (16, 4, 1, 32)[: given.rounds]:
        for name, job in pipelines.items():
            runs[name].append(measure(*job, *([size] if name.startswith("peer") else [])))
    results, expected = {}, runs["export"][0]["classes"]
    for name, own in runs.items():
        same = sum(a == b for a, b in zip(own[0]["classes"], expected, strict=True))
        results[name] = {
            "rows_a_second": round(max(run["rows_a_second"] for run in own)),
            "one_row_ms": round(min(run["one_row_ms"] for run in own), 2),
            "first_seconds": round(min(run["first_seconds"] for run in own), 2),
            "install_megabytes": megabytes(pipelines[name][0]),
            "same_class": same / len(expected),
        }
        print(f"| {name} | " + " | ".join(map(str, results[name].values())) + " |")
    about = {"threads": threads, "cpu_time": given.cpu_time, "rows": len(expected), "rounds": given.rounds}
    about["int8_on_dev"] = json.loads((work / "int8.json").read_text())
    given.out.write_text(json.dumps(about | {"pipelines": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
