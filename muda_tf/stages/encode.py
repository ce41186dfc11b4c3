"""Stage 3: convert the task's images to the inputs of the feature extractor F."""

from muda_tf.data.batches import resize_all
from muda_tf.data.task import Task, are_paths
from muda_tf.stages.job import Job


def encode_task(job: Job, task: Task) -> Task:
    """Return the task with a frozen backbone's vectors, resized pixels, or paths to stream."""
    framing, encoder = job.preload_framing, job.encoder
    if framing is None:
        return task
    if are_paths(task.target):
        return task.map_inputs(lambda paths: job.loader.load(paths, framing, encoder))
    resized = task.map_inputs(lambda images: resize_all(images, framing))
    return resized.map_inputs(encoder.encode) if encoder else resized
