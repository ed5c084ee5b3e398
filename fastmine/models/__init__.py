"""FaceNet's four networks, and two small ones for 28×28 images."""

from fastmine.models.inception import NN2, NN3, NN4
from fastmine.models.small import SiameseMLP, SmallCNN
from fastmine.models.zeiler_fergus import NN1

__all__ = ["NN1", "NN2", "NN3", "NN4", "SiameseMLP", "SmallCNN"]
