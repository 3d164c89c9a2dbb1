"""DeepStellar's ranges for the image mutations."""

import numpy as np

from jaxcov.search.mutators.images import ImageGenomes, ImageMutator
from tests.search.mutating import offspring

KINDS = "scale", "shear", "rotation", "contrast", "brightness"


def test_the_parameters():
    names = ImageMutator(15, 76, 50, (6, 6, 1), KINDS, (), "deepstellar").names
    found = [[float(name.split(":")[1]) for name in names if name.startswith(kind)] for kind in KINDS]
    assert [(min(own), max(own), len(own)) for own in found] == [
        (0.8, 1, 3),
        (-0.5, 0.4, 10),
        (-30, 29, 60),
        (0.6, 1.1, 6),
        (-20, 19, 40),
    ]


def test_a_mutant_is_what_its_name_says_and_no_copy_of_its_parent():
    mutator = ImageMutator(15, 76, 50, (6, 6, 1), ("contrast",), (), "deepstellar")
    images, zeros = np.full((4, 36), 100, np.uint8), np.zeros(4, np.int32)
    genomes, mutation, valid = offspring(mutator, ImageGenomes(images, images, zeros > 0, zeros, zeros))
    made = set(zip(np.array(mutator.names)[mutation], genomes.image[:, 0], strict=True))
    assert valid.all() and made == {(f"contrast:{level / 100}", level) for level in (60, 70, 80, 90, 110)}
