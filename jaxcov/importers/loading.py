"""Turns what `--model` names, or a module in memory, into a model."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from jaxcov.core.errors import InputError, UntranslatableError, choose
from jaxcov.core.files import as_path, sha256
from jaxcov.core.inputs import Input, as_numpy, check_names, quote_names
from jaxcov.core.keywords import PreprocessingKeywords
from jaxcov.data.tokens.subwords import SubwordVocabulary, read_tokenizer
from jaxcov.graph import saving as store
from jaxcov.graph.model import Model, Source
from jaxcov.graph.model_builder import ModelBuilder, Output, Sizes, Stored
from jaxcov.graph.module import initial_params
from jaxcov.graph.parity import Original
from jaxcov.graph.preprocessing import Preprocessing
from jaxcov.graph.tying import LazyWeightTying
from jaxcov.graph.zoo.feedforward import PUBLISHED, ZOO, Architecture
from jaxcov.graph.zoo.recurrent import RECURRENT
from jaxcov.importers.black_box.estimators import is_estimator
from jaxcov.importers.black_box.wrapping import black_box
from jaxcov.importers.huggingface.opening import is_live_spec, open_pretrained
from jaxcov.importers.live import call_factory, is_factory, is_keras, open_live, unpack_module
from jaxcov.importers.outputs import FIRST, Choice, OutputOptions, resolve_name
from jaxcov.importers.tokenizers import attach_tokenizer, pair_with_tokenizer, take_tokens_alone
from jaxcov.importers.units import takes_raw_values

# A `Model`, what `--model` takes, a Keras, PyTorch or Flax model, or a tuple as `unpack_module` takes it.
Spec = Any

KINDS = (
    "a Keras .h5 or .keras file, an .onnx file, a .safetensors file saved by jaxcov, ARCH@FILE for Keras "
    "weights alone, hf:NAME_OR_FOLDER for a Hugging Face model, "
    "package.module:function that returns a Keras, PyTorch, Flax or scikit-learn model, or one of "
) + ", ".join([*ZOO, *RECURRENT])

_KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")


def list_specs(specs: Sequence[Spec] | Spec) -> list[Spec]:
    """Lists one model or several. A tuple with an example, variables or a tokenizer is one module."""
    parts = specs[1:] if isinstance(specs, tuple) else ()
    if is_live_spec(specs) or any(isinstance(part, Mapping) or hasattr(part, "shape") for part in parts):
        return [specs]
    return list(specs) if isinstance(specs, list | tuple) else [specs]


def find_architecture(spec: object) -> Architecture | None:
    """Returns the architecture, if `spec` is a bare zoo name."""
    name = spec.lower() if isinstance(spec, str) else ""
    return RECURRENT[name].architecture() if name in RECURRENT else ZOO.get(name)


def split_spec(spec: str) -> tuple[str | None, Path]:
    """Splits ARCH@FILE, unless the @ is part of a path."""
    architecture, at, file = spec.partition("@")
    is_architecture = architecture.lower().endswith(".json") or Path(architecture).name == architecture
    if at and is_architecture and not Path(spec).exists():
        return architecture, as_path(file)
    return None, as_path(spec)


def _are_several(outputs: Sequence[Output]) -> bool:
    return sum(output.build is not None for output in outputs) > 1


@dataclasses.dataclass(frozen=True)
class Opened:
    """A network that has been read, and that may still need the shape of its input or a choice of output."""

    builder: ModelBuilder
    name: str
    source: Source | None = None
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    choice: Choice = dataclasses.field(default_factory=Choice)
    stored: Mapping[str, Input] | None = None  # how a job's data holds each of several inputs
    fallback: Callable[[UntranslatableError], Model] | None = None  # makes it a black box
    vocabulary: SubwordVocabulary | None = None  # of --tokenizer

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.builder.inputs

    def _build(self, shape: Sizes) -> Model:
        if self.builder.outputs is None:
            return Model(*self.builder.build(shape), loss=self.builder.loss)
        outputs = self.builder.outputs(shape)
        chosen = self.choice.pick(outputs, self.name)
        model = Model(
            *chosen.build_graph(),
            loss=chosen.loss or self.builder.loss,
            output=chosen.name if _are_several(outputs) else None,
            output_names=tuple(output.name for output in outputs),
            **(chosen.record or {}),
        )
        original = chosen.reference and Original(chosen.reference(), model.graph, model.checksum())
        return model.changed(original=original)

    def _attach(self, model: Model) -> Model:
        return attach_tokenizer(model, self.vocabulary) if self.vocabulary else model

    def sized(self, shape: Stored | None) -> Model:
        """Builds the model for inputs that are stored in this shape, or else for a size that works."""
        try:
            model = self.builder.first_fit(shape if shape and self.is_open else self.stored, self._build)
        except UntranslatableError as error:
            if self.fallback is None:
                raise
            model = self._attach(self.fallback(error))
            if self.preprocessing != Preprocessing():
                model = model.changed(preprocessing=self.preprocessing)
            return model.sized(shape) if shape and not isinstance(shape, Mapping) else model
        has_one = not model.graph.inputs  # otherwise the preprocessing waits for the choice of an input
        raw = has_one and self.preprocessing.divide is None and takes_raw_values(model.graph, model.params)
        source = self.source and self.source._replace(checksum=model.checksum())
        find, graph, output = self.builder.tying, model.graph, model.output
        return self._attach(model.changed(name=self.name)).changed(
            input_name=self.inputs[0].name if has_one and self.inputs else None,
            tying=LazyWeightTying(lambda: find(graph, output)) if find else None,
            preprocessing=self.preprocessing.override(divide=1) if raw else self.preprocessing,
            source=source,
            builder=self.builder.select_output(model.output) if self.is_open and source else None,
        )

    def choosing(self, **known: Any) -> "Opened":
        """Returns a copy whose `Choice` of an output has these fields replaced."""
        name, narrowed = known.get("name"), self.builder.for_output
        builder = narrowed(name) if name and narrowed else self.builder
        return dataclasses.replace(self, builder=builder, choice=dataclasses.replace(self.choice, **known))

    @property
    def has_choice(self) -> bool:
        """Whether a network of a fixed size has several outputs."""
        outputs = self.builder.outputs
        return outputs is not None and _are_several(self.builder.first_fit(self.stored, outputs))

    @property
    def chosen(self) -> str | None:
        """The name of the output that a network of a fixed size would be built with."""
        outputs = self.builder.outputs
        return outputs and self.choice.pick(self.builder.first_fit(self.stored, outputs), self.name).name

    @property
    def is_open(self) -> bool:
        return self.stored is None and self.builder.is_open


def _open_onnx(path: Path, vocabulary: SubwordVocabulary | None) -> Model | Opened:
    from jaxcov.importers.onnx.reading import open_onnx

    # The imports come late, since `open_onnx` tells of a missing extra.
    def identify() -> Source:
        from jaxcov.importers.onnx.file import data_files

        return Source(str(path.absolute()), "+".join(map(sha256, [path, *data_files(path)])), None, 0)

    def fall_back(error: UntranslatableError) -> Model:
        from jaxcov.importers.black_box.runtime import open_in_runtime

        source = identify()  # which refuses weights outside the file's folder
        return open_in_runtime(path, error).changed(source=source)

    try:
        return Opened(open_onnx(path, vocabulary), path.stem, identify(), fallback=fall_back)
    except UntranslatableError as error:
        return fall_back(error)


def _open_file(spec: str, vocabulary: SubwordVocabulary | None) -> Model | Opened:
    architecture, path = split_spec(spec)
    suffix, named = path.suffix.lower(), architecture and architecture.lower()
    if (path / "config.json").is_file() and (path / "model.safetensors").is_file():
        raise InputError(f"{path} is the folder of a Hugging Face model; give --model=hf:{path}")
    if architecture and suffix in (store.SUFFIX, ".onnx"):
        raise InputError(f"{path} carries its own architecture; leave out {architecture}@")
    if suffix == store.SUFFIX:
        model = store.read_model(path)
        return model.changed(source=Source(str(path.absolute()), sha256(path), None, model.checksum()))
    if suffix == ".onnx":
        return _open_onnx(path, vocabulary)
    if suffix in (".pkl", ".pickle", ".joblib"):
        raise InputError(
            f"{path} is a pickle, and opening one can run any code. If you trust it, load it in a function "
            "of your own and give --model=package.module:function; or export it to ONNX"
        )
    if suffix not in _KERAS_SUFFIXES:
        raise InputError(f"cannot load a model from {spec!r}; give {KINDS}")
    from jaxcov.importers.keras.reading import open_keras

    if architecture and named and not named.endswith(".json"):
        known = choose("architecture", architecture, ZOO)
        builder = open_keras(path, known)
        source = Source(f"{named}@{path.absolute()}", sha256(path), None, 0)
        return Opened(builder, named, source, known.preprocessing)
    json = as_path(architecture).absolute() if architecture else None
    builder, whole = open_keras(path, json), f"{json}@{path.absolute()}" if json else str(path.absolute())
    return Opened(builder, path.stem, Source(whole, sha256(path), sha256(json) if json else None, 0))


def _open_live(spec: Spec, vocabulary: SubwordVocabulary | None) -> tuple[ModelBuilder, str]:
    return open_live(take_tokens_alone(unpack_module(spec), vocabulary) if vocabulary else spec)


def _open(spec: Spec, vocabulary: SubwordVocabulary | None = None) -> Model | Opened:
    if isinstance(spec, Model | Opened):
        return spec
    if pretrained := open_pretrained(spec):
        return pretrained
    if known := find_architecture(spec):
        model = Model(graph := known.graph(), initial_params(graph, 0), known.preprocessing, spec.lower())
        if family := RECURRENT.get(model.name):
            rate = family.design.sample_rate
            model = dataclasses.replace(model, task=family.task, sample_rate=rate, any_length=True)
        return model.changed(source=Source(model.name, None, None, model.checksum()))
    if isinstance(spec, str) and is_factory(spec):
        made, name, source = call_factory(spec), spec.rpartition(":")[2], Source(spec, None, None, 0)
        if (pretrained := open_pretrained(made)) and pretrained.source:  # whose files a run can refer to
            return pretrained
        if isinstance(made := black_box(made) if is_estimator(made) else pretrained or made, Model):
            return made.changed(source=source._replace(checksum=made.checksum()))
        return Opened(_open_live(made, vocabulary)[0], name, source)
    if isinstance(spec, str | os.PathLike):
        return _open_file(os.fspath(spec), vocabulary)
    return black_box(spec) if is_estimator(spec) else Opened(*_open_live(spec, vocabulary))


def _open_with_tokenizer(spec: Spec, tokenizer: Any) -> Model | Opened:
    vocabulary = read_tokenizer(tokenizer)
    opened = _open(pair_with_tokenizer(spec, tokenizer, vocabulary), vocabulary)
    if opened is spec and not opened.vocabulary and (source := opened.source):
        # A file or a function that was opened without it could not derive its mask and its token types.
        is_unchanged = isinstance(opened, Opened) or source.checksum == opened.checksum()
        if is_unchanged and (source.spec.lower().endswith(".onnx") or is_factory(source.spec)):
            again = open_model(source.spec, vocabulary, **dataclasses.asdict(opened.preprocessing))
            name = opened.output if isinstance(opened, Model) else opened.choice.name
            (again,) = ask_for_outputs([again], OutputOptions(name))
            is_sized = isinstance(opened, Model) and not (opened.builder or opened.is_black_box)
            return again.sized(opened.graph.source_shape).changed(builder=None) if is_sized else again
    if isinstance(opened, Opened):
        return dataclasses.replace(opened, vocabulary=vocabulary)
    return attach_tokenizer(opened, vocabulary)


def share_tokenizer(opened: Sequence[Model | Opened]) -> list[Model | Opened]:
    """Gives the tokenizer of one model to those beside it that have no vocabulary."""
    known = next((each.vocabulary for each in opened if isinstance(each.vocabulary, SubwordVocabulary)), None)
    return [open_model(each, known) if known and not each.vocabulary else each for each in opened]


def open_model(spec: Spec, tokenizer: Any = None, **preprocessing: Any) -> Model | Opened:
    """Opens a model, and builds it unless the data must decide its input's shape or its output."""
    opened = _open(spec) if tokenizer is None else _open_with_tokenizer(spec, tokenizer)
    published = opened.preprocessing is PUBLISHED and opened is not spec
    given = any(value is not None for value in preprocessing.values())
    scaling = (Preprocessing() if published and given else opened.preprocessing).override(**preprocessing)
    if isinstance(opened, Model):
        return opened.changed(preprocessing=scaling)
    opened = dataclasses.replace(opened, preprocessing=scaling)
    return opened if opened.is_open or opened.has_choice else opened.sized(None)


def ask_for_outputs(
    opened: Sequence[Model | Opened], options: OutputOptions, *, required: bool = True
) -> list[Model | Opened]:
    """Tells each network that still has the choice which output `options` name."""
    return [
        each.choosing(name=name, required=required) if name and isinstance(each, Opened) else each
        for each, name in zip(opened, options.for_models(len(opened)), strict=True)
    ]


def check_outputs(models: Sequence[Model], options: OutputOptions) -> None:
    """Refuses an `--output` that had no effect. A model with one output may stand beside one with several."""
    for model, asked in zip(models, options.for_models(len(models)), strict=True):
        if asked is None or asked == FIRST:
            continue
        name = resolve_name(asked, model.output_names or [model.output or "0"])
        if model.output and name != model.output:
            raise InputError(
                f"--output={asked} comes too late for {model.name}, which was loaded with its output "
                f"{model.output}; choose where it is loaded from its source"
            )
        if name is None and not any(each.output for each in models):
            raise InputError(f"--output={asked} chooses among several outputs, but {model.name} has one")


def _describe_example(example: Any, inputs: Sequence[Input]) -> Stored:
    names = [each.name for each in inputs]
    if not isinstance(example, Mapping):
        if len(names) > 1:
            raise InputError(
                f"the model takes {quote_names(names)}; give the example as a dictionary of those"
            )
        return tuple(np.shape(example))[1:]
    if any(isinstance(part, Mapping) for part in example.values()):
        raise InputError("params are for a Flax linen module; a file or a function brings its own")
    names = list(example) if len(example) == 1 and len(names) < 2 else names or ["x"]
    check_names(names, example, "the example")
    stored = {name: Input.like(name, as_numpy(example[name])) for name in names}
    return stored if len(names) > 1 else stored[names[0]].shape


def load_model(
    spec: Spec,
    example: Any = None,
    *,
    params: Any = None,
    output: str | int | None = None,
    tokenizer: Any = None,
    **preprocessing: Unpack[PreprocessingKeywords],
) -> Model:
    """Imports a model from a file or from memory. Every job does this to its `model`.

    Args:
        spec: What `--model` takes, such as a file, `ARCH@FILE` or the name of an untrained architecture; a
            Keras model; a transformers model or pipeline; or a PyTorch or Flax module.
        example: A batch of inputs, or a dictionary with a batch of each. A module needs one, and it fixes
            the sizes that a file leaves open.
        params: A Flax linen module's variables.
        output: The name or position of one of several outputs.
        tokenizer: Anything that `read_tokenizer` takes, for a model of text whose source has none.
        **preprocessing: `divide`, `mean`, `std` and `bgr`, each of which replaces what a saved model carries.
            An architecture of the zoo takes that of its published weights unless any is given.

    Returns:
        The model.

    Example:
        >>> from flax import nnx
        >>> module, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), np.ones((2, 4), np.float32)
        >>> np.allclose(jaxcov.load_model(module, x)(x), module(x), atol=1e-6)
        True
    """
    if not (isinstance(spec, Model | Opened | str | os.PathLike) or is_keras(spec) or is_estimator(spec)):
        given = (part for part in (params, example) if part is not None)
        spec, example = (*(spec if isinstance(spec, tuple) else (spec,)), *given), None
    elif params is not None:
        raise InputError("params are for a Flax linen module; a file or a function brings its own")
    options = OutputOptions.among({"output": output})
    (opened,) = ask_for_outputs([open_model(spec, tokenizer, **preprocessing)], options)
    if example is not None:
        model = opened.sized(_describe_example(example, opened.inputs)).changed(builder=None)
    else:
        model = opened if isinstance(opened, Model) else opened.sized(None)
    check_outputs([model], options)
    return model
