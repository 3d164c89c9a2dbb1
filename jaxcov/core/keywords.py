"""The keywords of the public functions, as types for editors and type checkers.

`python -m tests.write_keywords` writes this file from the `Options` classes. None stands for the default.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class PreprocessingKeywords(TypedDict, total=False):
    divide: float | None
    mean: Any
    std: Any
    bgr: bool | None


class DataKeywords(TypedDict, total=False):
    split: str | PathLike[str] | None
    rows: str | slice | range | Sequence[int] | None
    x_key: str | PathLike[str] | None
    y_key: str | PathLike[str] | None
    resize: int | Sequence[int] | None
    short_side: int | None
    keep_aspect: Sequence[int] | None
    size_multiple: int | None
    resample: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] | None
    crop_rounding: Literal["even", "down"] | None
    channels: Literal[1, 3] | None
    bit_depth: int | None
    file_types: str | Sequence[str] | None
    label_column: str | int | None
    ignore_columns: Any
    header: bool | None
    footer: int | None
    comments: bool | None
    renamed_columns: bool | None
    decimal: Literal[".", ","] | None
    row_shape: int | Sequence[int] | None
    label_file: str | PathLike[str] | None
    class_names: Any
    class_order: Literal["number", "text"] | None
    ignore_labels: bool | None
    text_column: str | int | None
    tokens: Literal["words", "characters"] | None
    vocabulary_size: int | None
    label_vocabulary: str | PathLike[str] | None
    length: int | None
    truncate: Literal["start", "end"] | None
    window: int | None
    time_column: str | int | None
    horizon: int | None
    stride: int | None
    padding: float | str | None
    padding_side: Literal["left", "right"] | None
    sample_rate: int | None
    allow_truncated: bool | None


class InputKeywords(PreprocessingKeywords, DataKeywords, total=False):
    bounds: Sequence[float] | None
    domain: str | PathLike[str] | None
    data_kind: Literal["image", "series", "table"] | None
    domain_version: int | None
    task: Any
    output_layout: str | None
    mask_covers: Literal["whole", "centre"] | None
    ignore_label: int | None
    min_pixels: int | None
    confidence: float | None
    nms_iou: float | None
    clips: Literal["standardised", "alone", "padded"] | None
    pooling: Literal["mean", "cls"] | None
    vary: str | Sequence[str] | None
    tokenizer: Any
    output: str | int | None
    layers: str | PathLike[str] | None
    exclude_layers: str | PathLike[str] | None
    neurons: Literal["blocks", "layers"] | None


class TrackerKeywords(InputKeywords, total=False):
    plugin: Any
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None


class ProfileKeywords(InputKeywords, total=False):
    plugin: Any
    loop: Literal["host", "device"] | None
    batch_size: int | None
    shards: int | None
    precision: Literal["float32", "tf32", "bfloat16"] | None


class CoverageKeywords(ProfileKeywords, total=False):
    profile: Any
    save_profile: str | PathLike[str] | None
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None
    min_accuracy: float | None


class MeasureKeywords(CoverageKeywords, total=False):
    min_coverage: float | Sequence[float] | None
    resume: bool | None
    checkpoint_seconds: float | None


class PrioritizeKeywords(CoverageKeywords, total=False):
    strategy: str | None
    subset: str | PathLike[str] | None
    seed: int | None


class AutoKeywords(TypedDict, total=False):
    oracle: Any
    criterion: Any
    max_gap: float | Sequence[float] | None
    bound_unit: Literal["data", "spread"] | None
    guided: bool | None
    mutations: Any
    synonyms: str | PathLike[str] | None
    neighbours: int | None
    edit_share: float | Sequence[float] | None
    max_edits: float | None
    snr: float | Sequence[float] | None
    volume: float | None
    speed: float | None
    step: float | None
    steps: int | None
    linf: float | None
    changes: Any
    gradient_linf: float | None
    strength: float | None
    together: int | None
    additions: int | None
    shrink: bool | None


class MethodKeywords(AutoKeywords, total=False):
    constraint: Any
    target: int | None
    lambda1: float | None
    lambda2: float | None
    threshold: float | None
    patch_size: int | Sequence[int] | None
    patch_corner: Sequence[int] | None
    gain: float | None
    sign_change: bool | None
    mutants: int | None
    corpus_size: int | None
    save_corpus: bool | None
    variance: float | Sequence[float] | None
    norm: Literal["rms", "l2", "linf", "code"] | None
    radius: float | None
    scheduler: Any
    tries: int | None
    alpha: float | None
    beta: float | None
    grouping: str | None
    gamma: float | None
    p_min: float | None
    pool_size: int | None
    hit_buckets: bool | None
    quantise: str | Sequence[str] | None
    quantise_share: float | Sequence[float] | None
    variants: int | None
    neuron_choice: str | None
    neuron_count: int | None
    neuron_weight: float | None
    rivals: int | None
    queue_l2: float | None
    baseline: Literal["random", "seeds", "deeptest"] | None
    generation: Literal["targeted", "random", "gradient"] | None
    epsilon: float | Sequence[float] | None
    population: int | None
    patience: int | None
    orientation: Literal["inconsistency", "cost", "boundary", "none"] | None
    state_weight: float | None
    states: int | None
    uncovered: bool | None
    retry: bool | None
    scales: Any
    raw_gradient: bool | None
    overshoot: float | None
    phrase: str | PathLike[str] | None
    successes: int | None
    l2_weight: float | None


class RunKeywords(ProfileKeywords, total=False):
    against_class_names: Any
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None
    max_failing_seeds: int | None
    min_coverage: float | Sequence[float] | None
    min_accuracy: float | None
    seed: int | None
    evaluations: int | None
    seconds: float | None
    until_coverage: float | None
    round_size: int | None
    survey_rows: int | None
    resume: bool | None
    checkpoint_seconds: float | None


class AuditKeywords(RunKeywords, AutoKeywords, total=False):
    pass


class GenerateKeywords(RunKeywords, MethodKeywords, total=False):
    pass


class RepairKeywords(InputKeywords, MethodKeywords, total=False):
    plugin: Any
    min_accuracy: float | None
    method: Any
    rounds: int | None
    round_seeds: int | None
    round_evaluations: int | None
    epochs: int | None
    batch_size: int | None
    finding_share: float | None
    learning_rate: float | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    test_seeds: int | None
    evaluations: int | None
    seed: int | None
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None


class MutateKeywords(ProfileKeywords, total=False):
    profile: Any
    operators: Any
    mutants: int | None
    max_error: float | None
    relative_accuracy: float | None
    reduce: Literal["probe", "deepkernel"] | None
    keep: float | None
    probe_rows: int | None
    max_gap: float | None
    reuse: Any
    ratio: float | None
    scope: Literal["layer", "network"] | None
    sigma: float | None
    relative_sigma: float | None
    decimals: int | None
    noise: float | None
    forms: str | Sequence[str] | None
    seed: int | None
    epochs: int | None
    optimizer: str | None
    learning_rate: float | None
    schedule: str | None
    clip_norm: float | None
    repeats: int | None
    kill_test: Literal["glm", "wilcoxon"] | None
    fine_tune: bool | None
    kernel_layer: str | PathLike[str] | None
    neighbours: int | None
    min_cluster_size: int | None
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None
    min_accuracy: float | None
    resume: bool | None
    checkpoint_seconds: float | None


class DetectKeywords(InputKeywords, total=False):
    plugin: Any
    attack: Literal["fgsm", "bim", "deepfool", "cw", "rnntest"] | None
    k: int | Sequence[int] | None
    m: int | Sequence[int] | None
    measure: str | Sequence[str] | None
    multiset: bool | None
    layer: str | PathLike[str] | None
    references: int | None
    speaker: str | PathLike[str] | None
    seed: int | None
    criterion: Any
    max_gap: float | Sequence[float] | None
    bound_unit: Literal["data", "spread"] | None
    guided: bool | None
    step: float | None
    steps: int | None
    linf: float | None
    overshoot: float | None
    rivals: int | None
    phrase: str | PathLike[str] | None
    successes: int | None
    l2_weight: float | None
    profile_split: str | PathLike[str] | None
    profile_rows: str | slice | range | Sequence[int] | None
    min_accuracy: float | None


class TrainKeywords(PreprocessingKeywords, DataKeywords, total=False):
    bounds: Sequence[float] | None
    domain: str | PathLike[str] | None
    data_kind: Literal["image", "series", "table"] | None
    domain_version: int | None
    task: Any
    vary: str | Sequence[str] | None
    tokenizer: Any
    output: str | int | None
    epochs: int | None
    batch_size: int | None
    optimizer: str | None
    learning_rate: float | None
    schedule: str | None
    clip_norm: float | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    sampled_tokens: int | None
    classes: int | None
    seed: int | None
    units: int | None
    depth: int | None
    bidirectional: bool | None
    embedding: int | None
    dropout: float | None


class SweepKeywords(TypedDict, total=False):
    plugin: Any
    repeats: int | None
    confidence: float | None
    plot: str | Sequence[str] | None
    workers: int | None
    retries: int | None
