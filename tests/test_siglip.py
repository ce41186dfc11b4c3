"""Both towers against keras-hub's independent implementation, with the same weights."""

import keras_hub
import numpy as np
import pytest
import sentencepiece
import tiny_siglip as tiny
from safetensors.numpy import load_file

from muda_tf import UserError
from muda_tf.backbones.siglip import SigLIP
from muda_tf.layers.hooks import list_layers

SIZES = {
    "hidden_dim": tiny.WIDTH,
    "num_layers": 2,
    "num_heads": tiny.HEAD_COUNT,
    "intermediate_dim": 2 * tiny.WIDTH,
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tiny.write_tiny_siglip(tmp_path_factory.mktemp("siglip") / "model", layer_count=2)


def assign(layer, kernel, bias):
    """PyTorch stores a dense kernel as outputs x inputs."""
    layer.set_weights(
        [a.reshape(w.shape) for a, w in zip((kernel.T, bias), layer.weights, strict=True)]
    )


def load_layers(tensors, prefix, layers):
    for name, layer in layers.items():
        assign(layer, tensors[f"{prefix}.{name}.weight"], tensors[f"{prefix}.{name}.bias"])


def load_blocks(tensors, prefix, tower):
    blocks = sorted(
        (x for x in list_layers(tower) if hasattr(x, "self_attn")), key=lambda x: x.name
    )
    for index, block in enumerate(blocks):
        attention = block.self_attn
        layers = {
            "self_attn.q_proj": attention.query_dense,
            "self_attn.k_proj": attention.key_dense,
            "self_attn.v_proj": attention.value_dense,
            "self_attn.out_proj": attention.output_dense,
            "layer_norm1": block.layer_norm1,
            "layer_norm2": block.layer_norm2,
            "mlp.fc1": block.mlp.fc1,
            "mlp.fc2": block.mlp.fc2,
        }
        load_layers(tensors, f"{prefix}.encoder.layers.{index}", layers)
    tower.embedding.position_embedding.set_weights(
        [tensors[f"{prefix}.embeddings.position_embedding.weight"]]
    )


def test_image_tower_matches_keras_hub(directory):
    tensors, prefix = load_file(directory / "model.safetensors"), "vision_model"
    tower = keras_hub.models.SigLIPVisionEncoder(tiny.PATCH_SIZE, **SIZES, image_shape=(32, 32, 3))
    load_blocks(tensors, prefix, tower)
    kernel, bias = (tensors[f"{prefix}.embeddings.patch_embedding.{n}"] for n in ("weight", "bias"))
    tower.embedding.patch_embedding.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    head, attention = tower.head, tower.head.attention
    layers = {
        "post_layernorm": tower.post_layer_norm,
        "head.attention.out_proj": attention.output_dense,
        "head.layernorm": head.layer_norm,
        "head.mlp.fc1": head.mlp.fc1,
        "head.mlp.fc2": head.mlp.fc2,
    }
    load_layers(tensors, prefix, layers)
    packed = (
        np.split(tensors[f"{prefix}.head.attention.in_proj_{n}"], 3) for n in ("weight", "bias")
    )
    projections = attention.query_dense, attention.key_dense, attention.value_dense
    for arguments in zip(projections, *packed, strict=True):
        assign(*arguments)
    head.probe.assign(tensors[f"{prefix}.head.probe"])
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    expected = tower({"images": images / 127.5 - 1})
    np.testing.assert_allclose(SigLIP(str(directory)).encode(images), expected, atol=1e-4)


def test_text_tower_matches_keras_hub_and_is_cached(directory, monkeypatch):
    tensors, prefix = load_file(directory / "model.safetensors"), "text_model"
    tower = keras_hub.models.SigLIPTextEncoder(
        tiny.VOCABULARY_SIZE, tiny.WIDTH, **SIZES, max_sequence_length=tiny.TEXT_LENGTH
    )
    load_blocks(tensors, prefix, tower)
    tower.embedding.token_embedding.set_weights(
        [tensors[f"{prefix}.embeddings.token_embedding.weight"]]
    )
    load_layers(tensors, prefix, {"final_layer_norm": tower.post_layer_norm, "head": tower.head})
    tokens = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model")).encode(
        "red fox"
    )
    token_ids = np.array([[*tokens, 1, *[0] * (tiny.TEXT_LENGTH - len(tokens) - 1)]])
    expected = tower({"token_ids": token_ids})
    embeddings = SigLIP(str(directory)).embed_texts(["Red Fox", "a very long caption " * 9, "猫"])
    np.testing.assert_allclose(embeddings[:1], expected, atol=1e-4)
    monkeypatch.setattr(SigLIP, "_build_text_tower", None)
    np.testing.assert_array_equal(SigLIP(str(directory)).embed_texts(["猫"]), embeddings[2:])


@pytest.mark.parametrize("name", ["hf://google/not-cached", "no/such/directory"])
def test_missing_files_name_the_way_to_run_with_one_backbone(name):
    with pytest.raises(UserError, match="TEACHER=None"):
        SigLIP(name)
