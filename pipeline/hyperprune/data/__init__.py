"""Sources, splits and batches. `prepare.prepare_data` writes a folder once, and `Data` reads it."""

from hyperprune.data.info import Client, DataInfo
from hyperprune.data.loading import Data

__all__ = ["Client", "Data", "DataInfo"]
