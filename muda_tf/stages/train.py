"""Stage 6: pre-train and adapt, from the last checkpoint."""

import tensorflow as tf

from muda_tf.data.task import Distillation, TrainingData
from muda_tf.stages.job import Job
from muda_tf.storage.run_directory import RunDirectory
from muda_tf.training.checkpoints import Checkpoints, History
from muda_tf.training.datasets import TrainingDatasets
from muda_tf.training.loop import run_training


def train_model(
    job: Job,
    data: TrainingData,
    distillation: Distillation | None,
    run: RunDirectory,
    is_chief: bool,
) -> History:
    """Train to the recipe's last step, and return the curves. The chief writes checkpoints."""
    method, network = job.method, job.network
    if job.strategy is not tf.distribute.get_strategy() or job.precision != "float32":
        with job.strategy.scope():
            _, method = job.recipe.build(data.class_names, job.precision)
    framing = None if job.encoder else network.framing
    datasets = TrainingDatasets(job.recipe, data, framing, network.head_count, distillation)
    checkpoints, log_directory = Checkpoints(run.checkpoint_directory), run.log_directory
    return run_training(
        method, job.recipe, datasets, checkpoints, log_directory if is_chief else None
    )
