"""Black boxes that the tests build: a pipeline over a table with strings, and quantised networks."""

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, STRINGS = ["age", "income"], ["job", "region"]


def make_loans(rows, seed=0):
    """A frame with whole numbers, missing values, strings and names, and its labels."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "customer_id": np.arange(rows) + 1000,
            "age": rng.integers(18, 80, rows),
            "job": rng.choice(["clerk", "nurse, senior", "=pilot", "<b>chef</b>"], rows),
            "income": rng.normal(50_000, 15_000, rows).round(2),
            "region": rng.choice(["north", "süd", "east"], rows),
        }
    )
    score = (frame.age - 49) / 18 + (frame.income - 50_000) / 15_000 + 1.5 * (frame.job == "clerk") - 0.4
    labels = np.where(score + rng.normal(0, 0.2, rows) > 0, "grant", "deny")
    frame.loc[::9, "income"] = np.nan
    return frame, labels


def fit_pipeline(last, frame, labels):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = ColumnTransformer([("numbers", numbers, NUMBERS), ("strings", OneHotEncoder(), STRINGS)])
    return make_pipeline(columns, last).fit(frame, labels)


def export_pipeline(pipeline, path):
    """Writes it as skl2onnx does by default: one input for each column, and a ZipMap."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    types = [(name, FloatTensorType([None, 1])) for name in NUMBERS]
    types += [(name, StringTensorType([None, 1])) for name in STRINGS]
    path.write_bytes(convert_sklearn(pipeline, initial_types=types).SerializeToString())
    return path


def label_in_runtime(path, frame):
    feed = {name: frame[[name]].to_numpy(np.float32) for name in NUMBERS}
    feed |= {name: frame[[name]].to_numpy(object) for name in STRINGS}
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


def convert(source, form, calibration):
    """Writes a float file again with ONNX Runtime's own tools, and returns the new one."""
    from onnxruntime import quantization as q

    path = source.with_name(f"{form}.onnx")
    if form == "dynamic":
        q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8)
    elif form == "float16":
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
    else:
        batches = iter([{"x": row[None]} for row in calibration])

        class Reader(q.CalibrationDataReader):
            def get_next(self):
                return next(batches, None)

        q.quantize_static(source, path, Reader(), q.QuantFormat[form], activation_type=q.QuantType.QUInt8)
    return path


def run_alone(path, x):
    """ONNX Runtime's output for each row, in a batch of its own."""
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
