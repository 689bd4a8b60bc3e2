"""Finding an input size at which the given network runs."""

import logging
from collections.abc import Callable
from contextlib import suppress

from hyperprune.config.data import DataConfig
from hyperprune.data import DataInfo
from hyperprune.data.geometry import Intake, other_sizes
from hyperprune.given.model_source import InputSizeError, ModelSource
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights

log = logging.getLogger("hyperprune")


def fit_at_a_size(
    source: ModelSource, info: DataInfo, data: DataConfig, intake: Intake, store: Callable[[Intake], DataInfo]
) -> tuple[Model, Weights]:
    """At the size that the network asks for, the data's own, or a larger one. `store` replaces the data."""
    if not data.image_size and (wanted := source.size_for(info)) and wanted != info.shape[1:]:
        log.info("The network is made for %d×%d, so the data is prepared again at that size.", *wanted)
        info = store(intake := intake._replace(size=wanted, fixed=True))
    for size in other_sizes(info, data, intake):
        with suppress(InputSizeError):
            return source.fit(info, data)
        info = store(intake._replace(size=size, fixed=True))
    return source.fit(info, data)
