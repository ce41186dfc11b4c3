"""Part of stage 2: copy the labelled images and a sample of the target, for later updates."""

import contextlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageOps

from muda_tf.data.decoding import read_image
from muda_tf.data.index import DatasetIndex
from muda_tf.data.sampling import sample_indices
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.stages.index import IndexedTask
from muda_tf.stages.job import Job
from muda_tf.storage.image_store import ImageCatalog, ImageRecord, ImageStore
from muda_tf.storage.run_directory import RunDirectory

# Of the target, and again of the previous targets.
_MAX_SAMPLE_SIZE = 1000
# A larger unlabelled file is downscaled. A labelled one never is: its hashes exclude its
# duplicates from evaluation.
_MAX_VERBATIM_BYTES = 64_000
_MIN_COPY_SIZE, _JPEG_QUALITY = 256, 90


def store_images(job: Job, indexed: IndexedTask, run: RunDirectory) -> None:
    """Write RUN/images, keeping its valid copies, if the job's data is the user's files.

    Raises:
        UserError: If a copy cannot be written, or an image has changed since it was validated.
    """
    index, task, framing = job.data, indexed.task, job.network.framing
    if not (isinstance(index, DatasetIndex) and framing):
        return
    store, existing = ImageStore(run), ImageCatalog()
    with contextlib.suppress(UserError):
        existing = store.read_catalog() or existing

    def get_checksum(path: str) -> str:
        return job.loader.file_hashes[path].hex()

    labels = [label for label in index.labels if label.content_path not in indexed.skipped]
    labelled = {get_checksum(label.content_path): label.content_path for label in labels}
    previous = task.target[:0] if task.previous_targets is None else task.previous_targets
    sources = {
        get_checksum(path): path
        for paths in (task.target, previous)
        for path in paths[sample_indices(len(paths), _MAX_SAMPLE_SIZE)]
    } | labelled

    def write_copy(checksum: str) -> str:
        path, name = sources[checksum], existing.copies.get(checksum, "")
        is_labelled = checksum in labelled
        if store.find_copy(name) and (name.startswith(checksum) or not is_labelled):
            return name
        with translate_read_errors(path):
            if not is_labelled and os.path.getsize(path) > _MAX_VERBATIM_BYTES:
                size = max(_MIN_COPY_SIZE, *framing.resized_shape)
                return store.add_copy(_encode_downscaled(path, size, framing.bit_depth), ".jpg")
            name = store.add_copy(Path(path).read_bytes(), Path(path).suffix)
        if not name.startswith(checksum):
            raise UserError(f"{path} changed while it was being read. Repeat the command.")
        return name

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        copies = dict(zip(sources, executor.map(write_copy, sources), strict=True))
    targets = [*task.target, *(path for path in previous if get_checksum(path) in copies)]
    catalog = ImageCatalog(
        [ImageRecord(x.path, get_checksum(x.content_path), x.name) for x in labels],
        [ImageRecord(path, get_checksum(path)) for path in targets],
        copies,
    )
    store.write_catalog(catalog)


def _encode_downscaled(path: str, size: int, bit_depth: int | None) -> bytes:
    """Return a JPEG of the image, whose shorter side is at most `size`."""
    image, buffer = Image.fromarray(read_image(path, size, bit_depth)), io.BytesIO()
    if min(image.size) > size:
        image = ImageOps.cover(image, (size, size))
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
