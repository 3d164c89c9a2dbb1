"""Reads what a fitted scikit-learn estimator knows of its columns and its classes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import is_instance
from jaxcov.core.task_names import CLASSES, REGRESSION
from jaxcov.graph.host_call import BlackBox
from jaxcov.importers.black_box.answers import Scores, follow_labels, name_classes

_OUTLIER_LABELS = (-1, 1)


def is_estimator(value: object) -> bool:
    return is_instance(value, "sklearn.base", "BaseEstimator")


def _find_categories(step: Any, columns: Sequence[str]) -> Iterator[tuple[str, tuple[str, ...] | None]]:
    """Yields the columns that reach an encoder of categories, each with the strings that it knows."""
    step = getattr(step, "best_estimator_", step)
    if hasattr(step, "steps"):  # only an imputer leaves a column's values as they are
        parts = (part for _, part in step.steps if "Imputer" not in type(part).__name__)
        yield from _find_categories(next(parts, None), columns)
    elif hasattr(step, "transformers_"):
        for _, part, chosen in step.transformers_:
            key = np.asarray(chosen if not isinstance(chosen, slice) else [])
            if key.size:
                own = key if key.dtype.kind in "OU" else np.asarray(columns)[key]
                yield from _find_categories(part, own.ravel().tolist())
    elif columns and len(getattr(step, "categories_", ())) == len(columns):
        for name, levels in zip(columns, step.categories_, strict=True):
            yield name, tuple(str(level) for level in levels if isinstance(level, str)) or None


def _gives_one_class(classifier: Any) -> bool:
    """Tells a classifier that gives a row one class from one that gives it several labels."""
    last = getattr(classifier, "best_estimator_", classifier)
    if hasattr(last, "steps"):
        return _gives_one_class(last[-1])
    has_sigmoids = getattr(last, "out_activation_", None) == "logistic" and last.n_outputs_ > 1
    return isinstance(last.classes_, np.ndarray) and not (has_sigmoids or getattr(last, "multilabel_", False))


def _score_classes(estimator: Any, classes: Sequence[Any], batch: Any) -> Scores:
    """Returns probabilities whose largest is always that of the class which `predict` gives."""
    score = getattr(estimator, "predict_proba", None) or getattr(estimator, "decision_function", None)
    return follow_labels(estimator.predict(batch), score and score(batch), classes)


def describe_estimator(estimator: Any, name: str) -> tuple[BlackBox, dict[str, Any]]:
    """Returns the black box, and what `make_model` is to know of it."""
    from sklearn.base import is_classifier, is_clusterer, is_outlier_detector, is_regressor
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise InputError(f"{name} is not fitted; call its method fit first") from None
    if not hasattr(estimator, "predict"):
        raise InputError(f"{name} has no method predict; give black_box the method to test")
    predict, known = estimator.predict, dict[str, Any]()
    if is_regressor(estimator):
        known["task"] = REGRESSION
    elif is_clusterer(estimator):
        known["task"] = CLASSES
    elif is_outlier_detector(estimator) or (is_classifier(estimator) and _gives_one_class(estimator)):
        classes = getattr(estimator, "classes_", _OUTLIER_LABELS)
        predict = functools.partial(_score_classes, estimator, classes)
        known |= {"task": CLASSES, "classes": name_classes(classes)}
    if features := tuple(getattr(estimator, "feature_names_in_", ())):
        known["features"] = features
    if width := getattr(estimator, "n_features_in_", 0):
        known["input_shape"] = (int(width),)
    categories = dict(_find_categories(estimator, features or [str(column) for column in range(width)]))
    reason = "it is a scikit-learn estimator"
    return BlackBox(predict, name, reason, takes_frames=bool(features), categories=categories), known
