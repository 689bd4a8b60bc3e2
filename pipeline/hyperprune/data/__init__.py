"""Sources, splits and batches. `prepare.prepare_data` writes a folder once, and `Data` reads it."""

from hyperprune.data.info import Client, DataInfo
from hyperprune.data.loading import Data
from hyperprune.data.views import Views

__all__ = ["Client", "Data", "DataInfo", "Views"]
