"""SigLIP 2 (Tschannen et al., 2025): an image tower and a text tower with one embedding space.

keras-hub has no converter for its Transformers files, so both towers are built from the
safetensors file, and only when an embedding is missing from the cache.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import safetensors
from keras import KerasTensor, layers, ops

from muda_tf.backbones.base import Normalization
from muda_tf.backbones.encoder import Encoder
from muda_tf.backbones.hub import download_model, read_normalization
from muda_tf.backbones.token_merging import Tokens
from muda_tf.backbones.transformer_block import (
    Affine,
    BlockWeights,
    apply_attention,
    apply_block,
    apply_dense,
    apply_mlp,
    create_norm,
)
from muda_tf.data.batches import run_batches, split_batches
from muda_tf.data.framing import Framing
from muda_tf.errors import translate_read_errors
from muda_tf.storage.cache import Cache
from muda_tf.storage.files import compute_digest

# Increment this when a change alters the embeddings.
_CACHE_VERSION = 1
_MERGE_DEPTHS = (3 / 12, 5 / 12, 7 / 12, 9 / 12)
_END_TOKEN, _PADDING_TOKEN = 1, 0
_DEFAULT_HEAD_COUNT, _EPSILON = 12, 1e-6
_PROMPTS_PER_BATCH = 16
_REMEDY = "To adapt with one backbone, and without the class names, pass --gin TEACHER=None."


class SigLIP:
    """An `ImageEncoder` that also embeds text.

    Args:
        name: hf://OWNER/MODEL[@REVISION], or a directory with config.json, model.safetensors and
            tokenizer.model.
        merged_share: The share of the patches that merge at each of four depths.

    Raises:
        UserError: If the files cannot be downloaded or read.
    """

    def __init__(self, name: str, merged_share: float = 0.0) -> None:
        is_remote = name.startswith("hf://")
        self._directory = download_model(name, "TEACHER", _REMEDY) if is_remote else Path(name)
        self._merged_share, path = merged_share, self._directory / "model.safetensors"
        with translate_read_errors(path, _REMEDY):
            self._config = json.loads((self._directory / "config.json").read_bytes())
            self._file = safetensors.safe_open(path, "np")
            self.feature_dimension, _, patch_size, _ = self._get_shape("vision", "patch_embedding")
            patch_count, _ = self._get_shape("vision", "position_embedding")
            status = path.stat()
        self.framing = Framing(patch_size * round(patch_count**0.5))
        # Hashing 1.5 GB would take longer than the rest of a cached run's teacher.
        identity = _CACHE_VERSION, str(path.resolve()), status.st_size, status.st_mtime_ns
        self._text_cache_name = f"text-{compute_digest(np.array(repr(identity)))}"
        self.cache_name = f"features-{compute_digest(np.array(repr([identity, merged_share])))}"

    def encode(self, resized: np.ndarray) -> np.ndarray:
        """Return the embeddings of resized uint8 images, not normalised."""
        return self._image_encoder.encode(resized)

    def embed_texts(self, prompts: Sequence[str]) -> np.ndarray:
        """Return the embeddings of prompts in any language, not normalised."""
        cache, keys = Cache(self._text_cache_name), {p: _hash_prompt(p) for p in prompts}
        entries = cache.find(keys.values())
        if missing := [prompt for prompt, key in keys.items() if key not in entries]:
            tower, batches = (
                self._build_text_tower(),
                split_batches(np.array(missing), _PROMPTS_PER_BATCH),
            )
            embeddings = run_batches(tower, map(self._embed_tokens, batches))
            new = {keys[p]: row.tobytes() for p, row in zip(missing, embeddings, strict=True)}
            cache.store(new)
            entries |= new
        return np.stack([np.frombuffer(entries[keys[prompt]], np.float32) for prompt in prompts])

    @functools.cached_property
    def _image_encoder(self) -> Encoder:
        prefix, pixels = "vision_model.embeddings", keras.Input(self.framing.shape)
        normalization = read_normalization(self._directory) or Normalization([1 / 127.5], [-1.0])
        kernel = self._file.get_tensor(f"{prefix}.patch_embedding.weight").transpose(2, 3, 1, 0)
        size, side = len(kernel), self.framing.size // len(kernel)
        grid = ops.reshape(normalization.create_layer()(pixels), [-1, side, size, side, size * 3])
        patches = ops.reshape(ops.swapaxes(grid, 2, 3), [-1, side**2, size**2 * 3])
        bias = self._file.get_tensor(f"{prefix}.patch_embedding.bias")
        embedded = apply_dense(Affine(kernel.reshape(-1, len(bias)), bias), patches)
        tokens = self._apply_blocks("vision", embedded, self._merged_share)
        normed = create_norm(self._read_affine("vision_model.post_layernorm"), _EPSILON)(
            tokens.values
        )
        return Encoder(keras.Model(pixels, self._pool_by_attention(normed, tokens)), self.framing)

    def _pool_by_attention(self, values: KerasTensor, tokens: Tokens) -> KerasTensor:
        """One learnt query attends to every patch, and an MLP follows."""
        prefix = "vision_model.head"
        kernels = np.split(self._file.get_tensor(f"{prefix}.attention.in_proj_weight").T, 3, axis=1)
        biases = np.split(self._file.get_tensor(f"{prefix}.attention.in_proj_bias"), 3)
        norm, projections = (
            self._read_affine(f"{prefix}.layernorm"),
            list(map(Affine, kernels, biases, strict=True)),
        )
        block = self._read_block("vision", prefix, [norm, norm], projections, "attention")
        query = layers.Rescaling(0.0)(values[:, :1]) + self._file.get_tensor(f"{prefix}.probe")
        pooled = apply_dense(
            block.attention_output, apply_attention(block, query, values, tokens)[0]
        )
        return (pooled + apply_mlp(block, create_norm(norm, _EPSILON)(pooled)))[:, 0]

    def _build_text_tower(self) -> keras.Model:
        """From token embeddings to the text's embedding, which is read at the last position."""
        embedded = keras.Input(self._get_shape("text", "position_embedding"))
        last = self._apply_blocks("text", embedded).values[:, -1:]
        normed = create_norm(self._read_affine("text_model.final_layer_norm"), _EPSILON)(last)
        return keras.Model(
            embedded, apply_dense(self._read_affine("text_model.head"), normed)[:, 0]
        )

    def _embed_tokens(self, prompts: np.ndarray) -> np.ndarray:
        """The token table is half of the file, so only the rows in use are read."""
        import sentencepiece

        with translate_read_errors(path := self._directory / "tokenizer.model", _REMEDY):
            tokenizer = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        length, _ = self._get_shape("text", "position_embedding")
        ids = np.full((len(prompts), length), _PADDING_TOKEN)
        for row, prompt in zip(ids, prompts, strict=True):
            tokens = [*tokenizer.encode(str(prompt).lower())[: length - 1], _END_TOKEN]
            row[: len(tokens)] = tokens
        table = self._file.get_slice("text_model.embeddings.token_embedding.weight")
        distinct, positions = np.unique(ids, return_inverse=True)
        return np.concatenate([table[token : token + 1] for token in distinct.tolist()])[positions]

    def _apply_blocks(self, tower: str, embedded: KerasTensor, merged_share: float = 0.0) -> Tokens:
        positions = self._file.get_tensor(f"{tower}_model.embeddings.position_embedding.weight")
        tokens, prefix = (
            Tokens(embedded + positions[None], prefix_length=0),
            f"{tower}_model.encoder.layers",
        )
        count = sum(k.startswith(prefix) and k.endswith("fc1.bias") for k in self._file.keys())  # noqa: SIM118
        merge_depths = {round(count * depth) for depth in _MERGE_DEPTHS}
        for index in range(count):
            name = f"{prefix}.{index}"
            norms = [self._read_affine(f"{name}.layer_norm{number}") for number in (1, 2)]
            projections = [self._read_affine(f"{name}.self_attn.{role}_proj") for role in "qkv"]
            block = self._read_block(tower, name, norms, projections, "self_attn")
            tokens = apply_block(block, tokens, merged_share * (index + 1 in merge_depths))
        return tokens

    def _read_block(
        self, tower: str, name: str, norms: list[Affine], projections: list[Affine], attention: str
    ) -> BlockWeights:
        query, key, value = projections
        settings = self._config.get(f"{tower}_config", {})
        return BlockWeights(
            attention_norm=norms[0],
            query=query,
            key=key,
            value=value,
            attention_output=self._read_affine(f"{name}.{attention}.out_proj"),
            mlp_norm=norms[1],
            mlp_hidden=self._read_affine(f"{name}.mlp.fc1"),
            mlp_output=self._read_affine(f"{name}.mlp.fc2"),
            head_count=settings.get("num_attention_heads", _DEFAULT_HEAD_COUNT),
            epsilon=_EPSILON,
            activation=_apply_tanh_gelu,
        )

    def _read_affine(self, name: str) -> Affine:
        return Affine(
            self._file.get_tensor(f"{name}.weight").T, self._file.get_tensor(f"{name}.bias")
        )

    def _get_shape(self, tower: str, embedding: str) -> list[int]:
        return self._file.get_slice(f"{tower}_model.embeddings.{embedding}.weight").get_shape()


def _apply_tanh_gelu(values: KerasTensor) -> KerasTensor:
    """The tanh approximation of GELU, as a sigmoid, which avoids a slow power operation."""
    return values * ops.sigmoid(values * (1.5957691 + 0.07135482 * values * values))


def _hash_prompt(prompt: str) -> bytes:
    return hashlib.sha256(prompt.encode(errors="replace")).digest()
