"""What `cure` keeps in float32, and what that buys.

    python -m benchmarks.cure  # the 16-bit and int8 bugs of benchmarks/cases.py
    make benchmark-cure        # pretrained models in int8, beside QuantizationDebugger's recipe

The pretrained models' files are run by LiteRT alone, on the batch that they were calibrated on and
on a second one that neither tool has seen.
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

_TOKENS = 32
# The first half is calibrated on.
_TEXTS = (
    "The ferry left the harbour a little after six, and by the time the sun had cleared the hills "
    "most of the passengers were asleep on the benches, with their coats folded under their heads.",
    "To make the soup, soften two onions in butter over a low heat, add the carrots and a litre of "
    "stock, and let it simmer for about forty minutes before you season it with salt and pepper.",
    "Shares of the company fell by 4.5 percent on Tuesday, after it said that sales in Europe had "
    "been weaker than expected and that it would close two of its factories before the end of May.",
    '"I never said that I would come with you," she answered, and put the letter back in the '
    'drawer. "You only heard what you wanted to hear, as you have done since we were children."',
    "When a cell divides, it first copies each of its chromosomes, so that both of the new cells "
    "receive the same genes. Mistakes in this process are rare, and most of them are soon mended.",
    "The home side scored twice in the last ten minutes to win the match, and the crowd, which had "
    "been silent for most of the afternoon, stayed in the stadium and sang until it was dark.",
    "If the program does not start, check that the file is in the right folder and that you are "
    "allowed to read it. Then restart the computer, and send us the message that you see.",
    "The old bridge was built in 1874 to carry coal from the mines to the coast. It was closed to "
    "trains after the war, and today it is part of a footpath that runs the length of the valley.",
)


def resnet18():
    """Return timm's resnet18.a1_in1k with its classifier, and two batches of eight photos."""
    import keras_hub

    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", preprocessor=None
    )
    return model, *np.split(imagenet_photos(16, 224), 2)


def distilgpt2():
    """Return DistilGPT-2 with its logits, and two batches of four texts."""
    import keras_hub
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "distilbert/distilgpt2"
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{name}")
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids = np.int32([tokenizer.encode(text).ids[:_TOKENS] for text in _TEXTS])
    batches = ({"padding_mask": np.ones_like(x), "token_ids": x} for x in np.split(ids, 2))
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None), *batches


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


def agreement(model, path, x):
    """Return the logits' relative L2 error, and how often the same one is the largest."""
    expected, found = np.asarray(model(x)), run_file(path, x)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return f"{error:.2%}, same top {np.mean(found.argmax(-1) == expected.argmax(-1)):.0%}"


def run_pretrained(name, folder):
    from benchmarks import quantization_debugger as debugger

    model, x, unseen = PRETRAINED[name]()
    path = Path(folder, f"{name}.tflite")

    def show(tool, kept, conversions, start):
        seconds, report = time.monotonic() - start, kd.compare(model, x, path)
        print(
            f"{name}, {tool}: {len(kept)} kept, {path.stat().st_size / 1e6:.1f} MB, "
            f"{conversions} conversions in {seconds:.0f} s; error {agreement(model, path, x)}; "
            f"unseen {agreement(model, path, unseen)}; passes: {report.ok}, with "
            f"{len(report.faults)} faults and {len(report.unchecked)} of {len(report.layers)} "
            f"layers unchecked\n  kept: {kept}",
            flush=True,
        )

    start = time.monotonic()
    path.write_bytes(debugger.quantized(model, x))
    show("plain int8", [], 1, start)

    start = time.monotonic()
    content, denied = debugger.selectively_quantized(model, x)
    path.write_bytes(content)
    show("QuantizationDebugger", denied, 1, start)

    start = time.monotonic()
    cure = kd.cure(model, x, "litert:int8")
    print(cure, flush=True)
    if cure.report.ok:
        cure.save(path)
        show("cure", cure.keep_float32, cure.checks, start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(PRETRAINED)}; or else the cases")
    names = parser.parse_args().models
    if unknown := set(names) - set(PRETRAINED):
        parser.error(f"there is no model {unknown.pop()!r}")
    if not names:
        run_cases()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            run_pretrained(name, folder)


if __name__ == "__main__":
    main()
