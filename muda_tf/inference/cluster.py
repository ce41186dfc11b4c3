"""The workers of TF_CONFIG, as processes that exchange bytes."""

import dataclasses
import os
from typing import Any

import numpy as np

from muda_tf.errors import UserError, get_first_line


@dataclasses.dataclass(frozen=True)
class Cluster:
    """This process's position among the workers. By default it is the only one.

    Attributes:
        index: 0 for the chief.
        strategy: The `MultiWorkerMirroredStrategy`, if `worker_count` > 1.
    """

    index: int = 0
    worker_count: int = 1
    strategy: Any = None

    def gather(self, payload: bytes) -> list[bytes]:
        """Return every worker's `payload` in index order, once all have called this.

        Raises:
            UserError: If another worker has failed.
        """
        if self.strategy is None:
            return [payload]
        import tensorflow as tf

        # Collectives have no byte type. Each replica sends an index, a length and the padded bytes.
        words = np.frombuffer(payload + bytes(-len(payload) % 8), np.int64)
        message = tf.constant(np.concatenate([[self.index, len(payload)], words]))
        values = self.strategy.experimental_distribute_values_from_function(lambda _: message)
        try:
            received = self.strategy.gather(values, axis=0).numpy()
        except tf.errors.OpError as error:
            raise UserError(
                f"A worker in TF_CONFIG failed ({get_first_line(error)[:200]}). Repeat the command "
                "on every worker."
            ) from error
        payloads = {}
        while len(received):
            index, length = received[:2].tolist()
            end = 2 + -(-length // 8)
            payloads[index], received = received[2:end].tobytes()[:length], received[end:]
        return [payloads[index] for index in range(self.worker_count)]


def connect_cluster() -> Cluster:
    """Join the workers of TF_CONFIG, if it is set. Call this before any TensorFlow operation."""
    if not os.environ.get("TF_CONFIG"):
        return Cluster()
    from muda_tf.devices import join_cluster

    strategy: Any = join_cluster()
    resolver = strategy.cluster_resolver
    jobs = resolver.cluster_spec().as_dict()
    tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
    if len(tasks) < 2:
        return Cluster()
    if (task := (resolver.task_type, resolver.task_id)) not in tasks:
        raise UserError(f"The task in TF_CONFIG must be a chief or a worker. Received: {task}.")
    return Cluster(tasks.index(task), len(tasks), strategy)
