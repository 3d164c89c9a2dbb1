"""What a model's output means, under the names that `--task` takes."""

CLASSES, MULTILABEL, REGRESSION = "classes", "multilabel", "regression"
EMBEDDING = "embedding"  # a vector whose direction says what the input is like
FORECAST = "forecast"  # the next steps of a series
TOKEN_CLASSES = "token_classes"  # a tag for each word of a text
# These give a score for each token at each step.
NEXT_TOKEN = "next_token"  # a language model: step t predicts token t + 1
SEQUENCE = "sequence"  # the best token of each step, up to the end token
CTC = "ctc"  # the same, with repeats merged and blanks dropped
SEGMENTATION, DETECTION = "segmentation", "detection"


# The kinds of loss that a model's file may record. Each tells what the outputs mean.
CATEGORICAL_LOSS = "categorical"  # the outputs compete, and the largest is the answer
BINARY_LOSS = "binary"  # each output answers a yes-or-no question of its own
REGRESSION_LOSS = "regression"  # the outputs are quantities

NO_TOKEN = -1  # fills up a sequence that is a label or an answer
# In the place of a box's class: a row that fills up a list, and a region in which no box counts.
NO_OBJECT, CROWD = -1, -2
