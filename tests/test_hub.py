"""Model downloads, through the real Hugging Face client on a mock HTTP transport."""

import hashlib
import json
import logging

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from muda_tf.backbones.hub import download_model
from muda_tf.errors import UserError

COMMIT = "a" * 40
NAME = "hf://owner/model"


class MockHub:
    """One repository. `error` is the status and headers, or the exception, of `error_path`."""

    def __init__(self):
        self.files = {
            "config.json": b'{"model_type": "siglip"}',
            "preprocessor_config.json": b'{"image_mean": [0.5], "image_std": [0.5]}',
            "tokenizer.model": b"tokens",
            "model.safetensors": bytes(3_000_000),
            "pytorch_model.bin": b"pickle",
        }
        self.error, self.error_path, self.requests = None, "", []

    def handle_request(self, request):
        path = request.url.path
        name = path.rpartition("/")[2]
        self.requests.append((request.method, name))
        if self.error and self.error_path in path:
            if isinstance(self.error, Exception):
                raise self.error
            return httpx2.Response(self.error[0], headers=self.error[1])
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": compute_etag(content)}
                for name, content in self.files.items()
            ]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": "owner/model", "sha": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": compute_etag(self.files[name])}
        return httpx2.Response(200, headers=headers, content=self.files[name])


def compute_etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock_hub = MockHub()
    client = httpx2.Client(transport=httpx2.MockTransport(mock_hub.handle_request))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", client)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: client)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return mock_hub


def test_download_model_logs_size_and_then_uses_cache(hub, caplog):
    caplog.set_level(logging.INFO, "muda_tf")
    directory = download_model(NAME)
    assert {path.name for path in directory.iterdir()} == hub.files.keys() - {"pytorch_model.bin"}
    assert "Downloading owner/model (3 MB)" in caplog.text
    hub.requests.clear()
    assert download_model(NAME) == directory and not hub.requests


@pytest.mark.parametrize(
    ("config", "is_supported"),
    [
        ({"model_type": "dinov2"}, True),
        ({"architecture": "resnet50"}, True),
        ({"class_name": "ViTBackbone"}, True),
        ({"model_type": "llama"}, False),
        ({"model_type": "resnet"}, False),
        ({"architecture": "vit_base_patch16_224"}, False),
        ({}, False),
    ],
)
def test_download_model_fetches_weights_only_if_supported(hub, config, is_supported):
    hub.files["config.json"] = json.dumps(config).encode()
    if is_supported:
        download_model(NAME)
    else:
        with pytest.raises(UserError, match="unsupported architecture"):
            download_model(NAME)
    assert (("GET", "model.safetensors") in hub.requests) == is_supported


@pytest.mark.parametrize(
    ("error", "error_path", "expected"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "/resolve/", "is gated.*HF_TOKEN"),
        ((403, {"X-Error-Code": "GatedRepo"}), "safetensors", "is gated.*HF_TOKEN"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "", "or is private.*TEACHER.*HF_TOKEN"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "", "revision.*TEACHER"),
        ((403, {}), "", "HTTP 403 Forbidden.*HF_TOKEN"),
        ((403, {}), "safetensors", "HTTP 403 Forbidden.*HF_TOKEN"),
        ((503, {}), "", "HTTP 503.*Retry later"),
        (httpx2.ConnectError("No route"), "", "cannot be reached .No route.*TEACHER="),
    ],
)
def test_download_model_error_names_cause(hub, error, error_path, expected):
    hub.error, hub.error_path = error, error_path
    with pytest.raises(UserError, match=f"{expected}.* Or disable it.$"):
        download_model(NAME, "TEACHER", "Or disable it.")
