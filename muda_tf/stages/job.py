"""A job: a config with its models built, which every stage reads."""

import dataclasses
import time
from pathlib import Path
from typing import Self

import tensorflow as tf

from muda_tf.backbones.encoder import Encoder
from muda_tf.config.gin_adapter import Config
from muda_tf.data.framing import Framing
from muda_tf.data.framing_selection import select_framing
from muda_tf.data.index import DatasetIndex
from muda_tf.data.loader import ImageLoader
from muda_tf.data.task import Task, are_paths
from muda_tf.devices import log_devices, select_precision, select_strategy
from muda_tf.errors import translate_setting_errors
from muda_tf.methods import Method
from muda_tf.networks import Network
from muda_tf.stages.sample import limit_domains
from muda_tf.training.recipe import Recipe
from muda_tf.training.validation import validate_recipe


@dataclasses.dataclass(frozen=True)
class Job:
    """What exists before any image is decoded.

    Attributes:
        data: What the recipe's task factory returned, after `limit_domains`.
        network, method: In float32 on one device, for evaluation. Training may use a copy.
        precision: The Keras dtype policy of training.
        start_time: By `time.monotonic`.
    """

    config: Config
    data: DatasetIndex | Task
    network: Network
    method: Method
    strategy: tf.distribute.Strategy
    precision: str
    encoder: Encoder | None
    loader: ImageLoader
    start_time: float

    @property
    def recipe(self) -> Recipe:
        return self.config.recipe

    @property
    def preload_framing(self) -> Framing | None:
        """How images are resized before training. None for vectors, and for streamed photos."""
        is_streamed = self.network.trains_on_photos and are_paths(self.data.target)
        return None if is_streamed else self.network.framing

    def with_framing(self, framing: Framing) -> Self:
        network = dataclasses.replace(self.network, framing=framing)
        encoder = Encoder(network.encoder, framing) if network.encoder else None
        return dataclasses.replace(self, network=network, encoder=encoder)

    def with_precision(self, precision: str) -> Self:
        return dataclasses.replace(self, precision=precision)


def build_job(
    config: Config,
    data_dir: Path = Path(),
    data: DatasetIndex | None = None,
    loader: ImageLoader | None = None,
    stored_precision: str | None = None,
) -> Job:
    """Build the models, so that a wrong setting raises `UserError` before any image is read.

    Args:
        config: The settings.
        data_dir: The directory that the recipe's task factory reads.
        data: What that factory returns, if it has been called already.
        loader: One that has read some of the images already.
        stored_precision: That of the run being resumed. Under "auto", float32 is preserved.
    """
    start_time, recipe = time.monotonic(), config.recipe
    with translate_setting_errors():
        task = limit_domains(
            data or recipe.task(data_dir, recipe.seed), recipe.max_images_per_domain
        )
        network, method = recipe.build(task.class_names)
        validate_recipe(recipe, task.target, network)
    strategy = select_strategy(recipe.batch_size, recipe.replicas, network.trains_on_photos)
    log_devices(strategy)
    loader = loader or ImageLoader()
    job = Job(config, task, network, method, strategy, "float32", None, loader, start_time)
    job = job.with_framing(network.framing) if network.framing else job
    if isinstance(task, DatasetIndex) and task.validate_images and network.framing:
        preloader = loader if job.preload_framing else None
        has_backbone = bool(
            network.encoder and (network.member_preprocessings or not network.imported)
        )
        job = job.with_framing(select_framing(network.framing, task, preloader, has_backbone))
    keeps_float32 = recipe.precision == "auto" and stored_precision == "float32"
    return job.with_precision("float32" if keeps_float32 else select_precision(recipe.precision))
