"""The task `forecast`, the windows that it cuts from a table, and the natural changes of a series."""

import numpy as np
import pandas as pd
import pytest

import jaxcov
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.loading import read_data
from jaxcov.search.auto.sensors import SENSOR_LIMITS, SensorFaults
from tests.toys import dense_model

STEPS, HORIZON = 12, 3


def make_readings(rows=120):
    t, rng = np.arange(rows), np.random.default_rng(0)
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-28", periods=rows, freq="D"),
            "heat": 20 + 5 * np.sin(t / 5) + 0.01 * rng.normal(size=rows),
            "load": 4000 + 900 * np.cos(t / 7) + rng.normal(size=rows),
            "holiday": (t % 7 == 0).astype(int),
        }
    )


def cut(source, shape=(STEPS, 3), output=(HORIZON, 3), **settings):
    return read_data(source, None, InputSpec(shape, "forecast", tokens=0, output_shape=output), settings)


def make_kernel():
    """Continues the line through the last two readings of heat and of load, which noise upsets."""
    kernel, ahead = np.zeros((STEPS, 3, HORIZON, 2)), np.arange(1, HORIZON + 1)
    for channel in (0, 1):
        kernel[-1, channel, :, channel], kernel[-2, channel, :, channel] = 1 + ahead, -ahead
    return kernel.reshape(STEPS * 3, -1)


def make_model():
    return dense_model((make_kernel(), np.zeros(HORIZON * 2), "linear"), shape=(STEPS, 3))


WRITERS = {
    "plain": lambda frame, path: frame.to_csv(path, index=False),
    "newest first": lambda frame, path: frame[::-1].to_csv(path, index=False),
    "unnamed index": lambda frame, path: frame.set_index("date").rename_axis(None).to_csv(path),
    "european": lambda frame, path: frame.to_csv(
        path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    ),
    "american": lambda frame, path: frame.to_csv(path, index=False, date_format="%m/%d/%Y"),
    "digits": lambda frame, path: frame.to_csv(path, index=False, date_format="%Y%m%d"),
    "frame": lambda frame, path: frame.set_index("date"),
}


@pytest.mark.parametrize("way", WRITERS)
def test_windows_are_the_same_however_the_readings_are_saved(way, tmp_path):
    frame, path = make_readings(), tmp_path / "readings.csv"
    kept, values = WRITERS[way](frame, path), frame.iloc[:, 1:].to_numpy()
    data, starts = cut(path if kept is None else kept), range(0, 106, HORIZON)
    np.testing.assert_allclose(data.x, [values[at : at + STEPS] for at in starts])
    np.testing.assert_allclose(data.y, [values[at + STEPS : at + STEPS + HORIZON] for at in starts])


def test_no_window_spans_a_gap_or_a_missing_reading():
    frame = make_readings(40).drop(index=10)
    frame.loc[30, "load"] = np.nan
    data = cut(frame, (3, 4), (2,), label_column="heat", stride=2)
    heat = make_readings(40)["heat"].to_numpy()
    starts = [0, 2, 4, 11, 13, 15, 17, 19, 21, 23, 31, 33]
    np.testing.assert_array_equal(data.x[:, 0], [heat[at : at + 4] for at in starts])
    np.testing.assert_array_equal(data.y[..., 0], [heat[at + 4 : at + 6] for at in starts])


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        (lambda frame: frame, {"output": (3,)}, "say which of the columns"),
        (lambda frame: frame, {"shape": (12, 2)}, "3 channels"),
        (lambda frame: frame, {"shape": None}, "give window="),
        (lambda frame: frame, {"output": None}, "give horizon="),
        (lambda frame: frame[:14], {}, "none of its 14 rows"),
        (lambda frame: frame.iloc[:, 1:], {}, "no column is known to hold the time"),
        (lambda frame: frame.loc[frame.index.repeat(2)], {}, "the same time"),
    ],
)
def test_unclear_readings_are_refused(change, keywords, message):
    with pytest.raises(jaxcov.InputError, match=message):
        cut(change(make_readings()), **keywords)


def test_a_table_of_readings_asks_for_the_task():
    with pytest.raises(jaxcov.InputError, match="task='forecast'"):
        jaxcov.generate("auto", make_model(), make_readings())


@pytest.mark.integration
@pytest.mark.parametrize("labelled", [True, False])
def test_an_audit_of_readings_finds_real_and_bounded_faults(labelled, tmp_path):
    make_readings().to_csv(path := tmp_path / "readings.csv", index=False)
    labels = {"label_column": "heat,load"} if labelled else {"ignore_labels": True, "stride": HORIZON}
    run = jaxcov.audit(make_model(), path, task="forecast", evaluations=4000, out=tmp_path / "run", **labels)
    values = make_readings().iloc[:, 1:].to_numpy()
    windows = np.stack([values[at : at + STEPS] for at in range(0, 106 if labelled else 109, HORIZON)])

    def forecast(x):
        return (x.reshape(len(x), -1) @ make_kernel()).reshape(-1, HORIZON, 2)

    followed = [values[at : at + HORIZON, :2] for at in range(STEPS, 118, HORIZON)]
    right, rows = np.stack(followed) if labelled else forecast(windows), run.findings["seed_row"]
    deviations = (
        right.std(axis=(0, 1)) if labelled else right.reshape(len(right), -1).std(axis=0).reshape(3, 2)
    )

    def errors(x, rows):
        return np.sqrt(np.square((forecast(x) - right[rows]) / deviations).mean(axis=1))

    assert set(run.findings["family"]) == {"feature", "natural"}
    if labelled:
        clean = np.sqrt(np.square(errors(windows, slice(None))).mean())
        assert run.summary["models"][0]["scaled_rmse"] == pytest.approx(clean, rel=1e-3)
        assert ((errors(run.findings["x"], rows) - errors(windows[rows], rows)).max(axis=1) > 0.5).all()
        assert "the forecast of load" in (run.path / "report.html").read_text()
    else:  # nothing shows how a flat output is laid out, so each number has its own scale
        assert (np.abs((forecast(run.findings["x"]) - right[rows]) / deviations).max(axis=(1, 2)) > 0.5).all()
    np.testing.assert_array_equal(run.findings["x"][..., 2], windows[rows, :, 2])
    assert jaxcov.replay(run).ok


@pytest.mark.integration
@pytest.mark.parametrize("axis", [0, 1])
def test_each_fault_of_a_sensor_is_scaled_for_its_channel(axis):
    values = make_readings(400).iloc[:, 1:].to_numpy(np.float32)
    x = values.reshape(4, 100, 3)
    stored = x if axis else x.swapaxes(1, 2)
    domain = infer_domain(
        jaxcov.load_data(stored), stored.shape[1:], DomainOptions(), channel_axis=axis
    ).domain
    faults = SensorFaults.over(domain, tuple(SENSOR_LIMITS), (), 1.0)
    assert faults.kinds == ("noise", "dropped", "drift_0", "drift_1")
    changed = np.asarray(faults(domain, domain.view(stored), np.eye(4, dtype=np.float32))).reshape(
        stored.shape
    )
    changed = changed if axis else changed.swapaxes(1, 2)
    moved = (changed - x) / values.std(axis=0)
    np.testing.assert_allclose(moved[0].std(axis=0), [0.1, 0.1, 0], atol=0.02)
    lost = np.flatnonzero(moved[1].any(axis=1))
    assert 3 < len(lost) < 20
    np.testing.assert_array_equal(changed[1, lost, :2], x[1, lost - 1, :2])
    for channel in (0, 1):
        ramp = np.outer(np.arange(1, 101) / 400, np.eye(3)[channel])
        np.testing.assert_allclose(moved[2 + channel], ramp, atol=0.005)
