"""Predictions as CSV: streamed, divided among workers, and resumed after a kill."""

import contextlib
import hashlib
import io
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from muda_tf.data.path_store import PathStore
from muda_tf.data.readers.locations import iterate_image_paths
from muda_tf.errors import UserError
from muda_tf.inference.cluster import Cluster
from muda_tf.inference.predictor import Predictor
from muda_tf.progress import create_progress_bar
from muda_tf.storage.cache import Cache
from muda_tf.storage.files import print_csv
from muda_tf.storage.outputs import require_replaceable, write_output

_log = logging.getLogger(__name__)


def write_predictions(
    predictor: Predictor,
    locations: Sequence[str | Path],
    output: Path | TextIO,
    cluster: Cluster | None = None,
    **column_options: bool,
) -> int:
    """Write a header and a row for each image, and return the number of images.

    Args:
        predictor: The model.
        locations: Images, directories or lists.
        output: A stream, or a file. A file is replaced atomically. Until then each finished chunk
            is in a hidden checkpoint beside it, which the same call reuses after a kill.
        cluster: Every worker makes the same call, and the chief writes `output`.
        column_options: The arguments of `PredictionResult.iterate_rows`.

    Raises:
        UserError: If a location cannot be read, `output` cannot be replaced, or the workers have
            different models or images.
    """
    cluster, paths = cluster or Cluster(), PathStore()
    if isinstance(output, Path) and cluster.index == 0:
        require_replaceable(output, "predict")
    for path in itertools.chain.from_iterable(map(iterate_image_paths, locations)):
        paths.append(path)
    header = _format_rows([predictor.predict([]).get_column_names(**column_options)])
    job_id = _hash_values([predictor.model_id, header])
    checkpoint = _open_checkpoint(output, cluster.index) if isinstance(output, Path) else None

    def predict_chunk(chunk: Sequence[str]) -> bytes:
        key = _hash_values([job_id, *map(_describe_file, chunk)])
        if checkpoint and (content := checkpoint.find([key]).get(key)):
            return content
        result = predictor.backend.predict_chunk(chunk, embeddings=False)
        content = _format_rows(list(result.iterate_rows(**column_options)))
        if checkpoint:
            checkpoint.store({key: content})
        return content

    size = _agree_on_chunk_size(cluster, job_id, paths, predictor.backend.chunk_size)
    with _open_output(output if cluster.index == 0 else None) as write:
        write(header)
        for content in _map_chunks(predict_chunk, paths, size, cluster):
            write(content)
    cluster.gather(b"")  # The other workers keep their checkpoints until the file is complete.
    if checkpoint:
        checkpoint.path.unlink(missing_ok=True)
    return len(paths)


def _agree_on_chunk_size(cluster: Cluster, job_id: bytes, paths: PathStore, size: int) -> int:
    """Return the largest `size` of any worker, after checking that all have the same job."""
    if cluster.worker_count > 1 and len(set(cluster.gather(job_id + _hash_values(paths)))) > 1:
        raise UserError(
            "The workers in TF_CONFIG have different models, columns or image paths. Run the same "
            "command on each, with the images at the same absolute paths."
        )
    return max(map(int, cluster.gather(str(size).encode())))


def _map_chunks(
    function: Callable[[Sequence[str]], bytes], paths: PathStore, size: int, cluster: Cluster
) -> Iterator[bytes]:
    """Yield `function` of each chunk in order. Each worker computes one chunk in each round."""
    with create_progress_bar("Predicting", len(paths), shown=cluster.index == 0) as bar:
        for batch in itertools.batched(paths, size * cluster.worker_count, strict=False):
            chunk = batch[cluster.index * size : (cluster.index + 1) * size]
            yield from cluster.gather(function(chunk) if chunk else b"")
            bar.update(len(batch))


def _open_checkpoint(output: Path, worker_index: int) -> Cache:
    name = f".partial-predict-{_hash_values([output.name]).hex()[:16]}-{worker_index}"
    checkpoint = Cache(name, output.parent)
    if checkpoint.path.exists():
        _log.info("Resuming from %s.", checkpoint.path)
    return checkpoint


@contextlib.contextmanager
def _open_output(output: Path | TextIO | None) -> Iterator[Callable[[bytes], object]]:
    if isinstance(output, Path):
        with write_output(output, "predict") as path, path.open("wb") as file:
            yield file.write
    else:
        yield lambda content: output and output.write(content.decode())


def _format_rows(rows: list[list[Any]]) -> bytes:
    print_csv(text := io.StringIO(), rows[0], rows[1:])
    return text.getvalue().encode(errors="backslashreplace")


def _describe_file(path: str) -> tuple[object, ...]:
    """Return values that change with the file's content or permissions."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return path, status.st_size, status.st_mtime_ns, status.st_mode
    return (path,)


def _hash_values(values: Iterable[object]) -> bytes:
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode())
    return digest.digest()
