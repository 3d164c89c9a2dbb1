"""What users' own code does with a model of speech, by which findings are judged again."""

import warnings
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import torch


def export_speech(model, processor, folder, *, quantised=False):
    """Writes the model as an ONNX file of any length beside its processor, as Optimum does."""
    processor.save_pretrained(folder)
    path, names = folder / "model.onnx", {"input_names": ["input_values"], "output_names": ["logits"]}
    axes = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(1, 8000),), path, **names, dynamic_axes=axes, dynamo=False)
        if quantised:
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(path, path := folder / "int8.onnx", op_types_to_quantize=["MatMul"])
    return path


def transcribe(model, processor, sound):
    """Runs a module or an ONNX file on one 16-bit sound, without the zeros that pad it."""
    x = processor(np.trim_zeros(sound, "b") / 2**15, sampling_rate=16000, return_tensors="pt").input_values
    if isinstance(model, Path):
        (logits,) = onnxruntime.InferenceSession(model).run(None, {"input_values": x.numpy()})
    else:
        with torch.no_grad():
            logits = model(x).logits
    return processor.batch_decode(logits.argmax(-1))[0]


def count_word_errors(right, heard):
    counts = jiwer.process_words(right, heard)
    return counts.substitutions + counts.deletions + counts.insertions
