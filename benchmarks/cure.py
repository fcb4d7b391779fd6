"""What `cure` keeps in float32, and what that buys.

    python -m benchmarks.cure  # the 16-bit and int8 bugs of benchmarks/cases.py
    make benchmark-cure        # pretrained models in int8, beside QuantizationDebugger's recipe

The pretrained models' files are run by LiteRT alone, on the batch that they were calibrated on and
on others that neither tool has seen.
"""

import argparse
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import kerasdebug as kd
from benchmarks import cases
from benchmarks.batches import imagenet_photos

PRECISION_CASES = [x for x in cases.CASES if x.target.endswith(("float16", "int8"))]

_TOOLS = ("cure", "debugger", "plain")
# A check of DistilGPT-2 takes hundreds of passes, so its batch is small. It is the first two texts.
_TOKENS = 16
_TEXTS = (
    "The ferry left the harbour a little after six, and most of the passengers were asleep.",
    "Shares of the company fell by 4.5 percent on Tuesday, after it said that sales were weak.",
    "To make the soup, soften two onions in butter over a low heat, and add the carrots.",
    '"I never said that I would come with you," she answered, and put the letter away.',
    "When a cell divides, it first copies its chromosomes, so that both new cells get the same.",
    "The home side scored twice in the last ten minutes, and the crowd sang until it was dark.",
    "If the program does not start, check that the file is in the right folder and is readable.",
    "The old bridge was built in 1874 to carry coal from the mines to the ships on the coast.",
)


def resnet18():
    """Return timm's resnet18.a1_in1k, two batches, and what turns its outputs into logits."""
    import keras_hub

    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", preprocessor=None
    )
    return model, np.split(imagenet_photos(16, 224), 2), lambda logits: logits


def distilgpt2():
    """Return DistilGPT-2's backbone, four batches, and what turns its outputs into logits."""
    import keras_hub
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "distilbert/distilgpt2"
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{name}")
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids = np.int32([tokenizer.encode(text).ids[:_TOKENS] for text in _TEXTS])
    batches = [{"padding_mask": np.ones_like(x), "token_ids": x} for x in np.split(ids, 4)]
    table = np.asarray(backbone.token_embedding.embeddings)
    return backbone, batches, lambda hidden: hidden @ table.T


PRETRAINED = {build.__name__: build for build in (resnet18, distilgpt2)}


def labelled(case):
    """Return a case's model and batch, with labels if its bug shows only in training."""
    model, x = case.build()
    if case.phase == "forward":
        return model, x, None
    model.compile("sgd", "mse")
    return model, x, cases.normal(len(x), *model.output_shape[1:])


def run_cases():
    print("| case | kept | output error before | after | checks | cured | each is needed |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for case in (case for case in PRECISION_CASES if case.is_present):
        model, x, y = labelled(case)
        cure = kd.cure(model, x, case.target, y=y)
        fewer = (set(cure.keep_float32) - {name} for name in cure.keep_float32)
        is_needed = not any(
            kd.compare(model, x, case.target, y=y, keep_float32=k).ok for k in fewer
        )
        errors = f"{cure.before.output_error:.2%} | {cure.report.output_error:.2%}"
        kept = ", ".join(cure.keep_float32)
        print(
            f"| {case.name} | {kept} | {errors} | {cure.checks} | {cure.report.ok} | {is_needed} |"
        )


def run_file(path, x):
    """Return a file's one output. Both tools number its inputs in the order of the batch."""
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(str(path))
    runtime.allocate_tensors()
    ports = sorted(runtime.get_input_details(), key=lambda port: port["name"])
    for port, value in zip(ports, keras.tree.flatten(x), strict=True):
        runtime.set_tensor(port["index"], value)
    runtime.invoke()
    return runtime.get_tensor(runtime.get_output_details()[0]["index"])


def agreement(model, path, batches, to_logits):
    """Return the outputs' relative L2 error, and how often the same logit is the largest."""
    expected = np.concatenate([model(x) for x in batches])
    found = np.concatenate([run_file(path, x) for x in batches])
    same = np.mean(to_logits(found).argmax(-1) == to_logits(expected).argmax(-1))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return f"{error:.2%}, same top {same:.0%}"


def run_pretrained(name, tools, folder):
    from benchmarks import quantization_debugger as debugger

    model, (x, *unseen), to_logits = PRETRAINED[name]()
    path = Path(folder, f"{name}.tflite")

    def show(tool, kept, conversions, start, report=None):
        seconds = time.monotonic() - start
        seen, others = (agreement(model, path, each, to_logits) for each in ([x], unseen))
        print(f"{name}, {tool}: {len(kept)} kept: {', '.join(kept)}")
        print(f"  {path.stat().st_size / 1e6:.1f} MB, {conversions} conversions in {seconds:.0f} s")
        print(f"  error {seen}; on other batches {others}", flush=True)
        report = kd.compare(model, x, path) if report is None else report
        print(
            f"  passes: {report.ok}; of {len(report.layers)} layers, {len(report.faults)} are at "
            f"fault and {len(report.unchecked)} unchecked",
            flush=True,
        )

    if "cure" in tools:
        start = time.monotonic()
        cure = kd.cure(model, x, "litert:int8")
        print(cure, flush=True)
        if cure.report.ok:
            cure.save(path)
            show("cure", cure.keep_float32, cure.checks, start, cure.report)
    if "debugger" in tools:
        start = time.monotonic()
        content, denied = debugger.selectively_quantized(model, x)
        path.write_bytes(content)
        show("QuantizationDebugger", denied, 1, start)
    if "plain" in tools:
        start = time.monotonic()
        path.write_bytes(debugger.quantized(model, x))
        show("plain int8", [], 1, start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(PRETRAINED)}; or else the cases")
    parser.add_argument("--tools", nargs="+", choices=_TOOLS, default=_TOOLS)
    args = parser.parse_args()
    names = args.models
    if unknown := set(names) - set(PRETRAINED):
        parser.error(f"there is no model {unknown.pop()!r}")
    if not names:
        run_cases()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            run_pretrained(name, args.tools, folder)


if __name__ == "__main__":
    main()
