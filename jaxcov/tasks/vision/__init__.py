"""Tasks whose answer lies in the image, and so moves with it."""

from jaxcov.tasks.vision.detection import ObjectDetection
from jaxcov.tasks.vision.segmentation import Segmentation

__all__ = ["ObjectDetection", "Segmentation"]
