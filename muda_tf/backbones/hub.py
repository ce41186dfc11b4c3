"""Downloading a pretrained model's files, and reading the preprocessing that they state."""

import contextlib
import errno
import functools
import json
import logging
from http import HTTPStatus
from pathlib import Path
from typing import Any

from muda_tf.backbones.base import Normalization
from muda_tf.errors import UserError, get_first_line

_log = logging.getLogger(__name__)

_WEIGHT_PATTERNS = "*.safetensors", "*.weights.h5"
_FILE_PATTERNS = "*.json", "tokenizer.model", *_WEIGHT_PATTERNS
# The `model_type` of Transformers, and the `class_name` of keras-hub.
_SUPPORTED_TYPES = {
    *("dinov2", "dinov2_with_registers", "siglip", "vit"),
    *("DINOV2Backbone", "ResNetBackbone", "ViTBackbone"),
}


def download_model(name: str, setting: str = "BACKBONE", remedy: str = "") -> Path:
    """Return the directory of a model's files, with no request if they are cached.

    Args:
        name: hf://OWNER/MODEL, with an optional @REVISION.
        setting: The gin setting that holds `name`, for error messages.
        remedy: A sentence to append to any error message.

    Raises:
        UserError: If the download fails, or the architecture is not supported. The architecture
            is checked before the weights are downloaded.
    """
    import huggingface_hub

    repository, _, revision = name.removeprefix("hf://").partition("@")
    fetch_snapshot = functools.partial(
        huggingface_hub.snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=list(_FILE_PATTERNS),
    )
    try:
        with contextlib.suppress(FileNotFoundError):
            cached = Path(fetch_snapshot(local_files_only=True))
            has_weights = any(any(cached.glob(pattern)) for pattern in _WEIGHT_PATTERNS)
            if has_weights and read_normalization(cached):
                return cached
        directory = Path(fetch_snapshot(allow_patterns="config.json"))
        _validate_architecture(_read_config(directory, "config.json"), repository, setting)
        _log_download_size(fetch_snapshot(dry_run=True), repository)
        return Path(fetch_snapshot())
    except Exception as error:  # The client raises many unrelated types.
        message = _describe_error(error, name, setting)
        raise UserError(f"{message} {remedy}".strip()) from error


def _validate_architecture(config: dict[str, Any], repository: str, setting: str) -> None:
    timm_architecture = config.get("architecture", "")
    model_type = timm_architecture or config.get("model_type") or config.get("class_name")
    is_supported_timm = timm_architecture.startswith(("resnet", "mobilenetv3_large"))
    if model_type not in _SUPPORTED_TYPES and not is_supported_timm:
        raise UserError(
            f"{repository} has an unsupported architecture ({model_type or 'none in config.json'})"
            f". Set {setting} to a DINOv2, a ViT, or a ResNet from timm or keras-hub."
        )


def _log_download_size(files: Any, repository: str) -> None:
    if byte_count := sum(file.file_size or 0 for file in files if file.will_download):
        _log.info(
            "Downloading %s (%s MB) from Hugging Face.", repository, f"{byte_count / 1e6:,.0f}"
        )


def _describe_error(error: BaseException, name: str, setting: str) -> str:
    """Return the cause and the remedy. The client reports most causes as a missing cache entry."""
    import httpx2
    from huggingface_hub import errors

    if isinstance(error, UserError):
        return str(error)
    while (
        isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__
    ):
        error = error.__cause__
    copy_remedy = f"""copy its files to a directory and pass --gin '{setting}="that/directory"'"""
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN to an "
            "access token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The revision of {name} does not exist. Correct {setting}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{name} does not exist, or is private. Correct {setting}, or set HF_TOKEN."
    if isinstance(error, errors.HFValidationError):
        return f"{setting} must have the form hf://OWNER/MODEL[@REVISION]. Received: {name!r}."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        cause = (
            f"The download of {name} was refused (HTTP {status} {error.response.reason_phrase})."
        )
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"{cause} Retry later, or {copy_remedy}."
        return f"{cause} Set HF_TOKEN to a valid access token, check any proxy, or {copy_remedy}."
    cause = get_first_line(error)[:200].rstrip(".")
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return (
            f"Cannot store {name} ({cause}). Set HF_HOME to a writable directory with free space."
        )
    if not isinstance(error, httpx2.TransportError | ConnectionError | FileNotFoundError):
        return f"Cannot download {name} ({cause}). Retry, or {copy_remedy}."
    return (
        f"{name} is not on this machine, and Hugging Face cannot be reached ({cause}). "
        f"Connect once, or {copy_remedy}."
    )


def _read_config(directory: Path, name: str) -> dict[str, Any]:
    return json.loads((directory / name).read_bytes()) if (directory / name).is_file() else {}


def read_normalization(directory: Path) -> Normalization | None:
    """Return what the files of timm, Transformers or keras-hub state, if they state it."""
    if "mean" in (timm := _read_config(directory, "config.json").get("pretrained_cfg", {})):
        return Normalization.from_statistics(timm["mean"], timm["std"])
    if "image_mean" in (processor := _read_config(directory, "preprocessor_config.json")):
        return Normalization.from_statistics(processor["image_mean"], processor["image_std"])
    converter = _read_config(directory, "image_converter.json").get("config", {})
    scale, offset = converter.get("scale"), converter.get("offset") or [0.0]
    return Normalization(scale, offset) if scale else None
