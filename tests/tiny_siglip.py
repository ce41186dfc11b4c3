"""A random SigLIP for 32-pixel images, in the files that Transformers writes."""

import io
import json

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

WIDTH, HEAD_COUNT, VOCABULARY_SIZE, TEXT_LENGTH, PATCH_SIZE, PATCH_COUNT = 16, 2, 40, 12, 8, 16


def write_tiny_siglip(directory, layer_count=1):
    rng, tensors = np.random.default_rng(0), {}

    def add_affine(name, *shape):
        is_norm = len(shape) == 1
        scale = 0.1 if is_norm else np.prod(shape[1:]) ** -0.5
        tensors[f"{name}.weight"] = rng.normal(is_norm, scale, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])

    def add_mlp(name):
        add_affine(f"{name}.mlp.fc1", 2 * WIDTH, WIDTH)
        add_affine(f"{name}.mlp.fc2", WIDTH, 2 * WIDTH)

    for tower, length in ("vision_model", PATCH_COUNT), ("text_model", TEXT_LENGTH):
        tensors[f"{tower}.embeddings.position_embedding.weight"] = rng.normal(
            0, 0.1, (length, WIDTH)
        )
        for block in (f"{tower}.encoder.layers.{index}" for index in range(layer_count)):
            for projection in ("q", "k", "v", "out"):
                add_affine(f"{block}.self_attn.{projection}_proj", WIDTH, WIDTH)
            add_affine(f"{block}.layer_norm1", WIDTH)
            add_affine(f"{block}.layer_norm2", WIDTH)
            add_mlp(block)
    add_affine("vision_model.embeddings.patch_embedding", WIDTH, 3, PATCH_SIZE, PATCH_SIZE)
    for norm in (
        "vision_model.post_layernorm",
        "vision_model.head.layernorm",
        "text_model.final_layer_norm",
    ):
        add_affine(norm, WIDTH)
    add_affine("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    add_affine("text_model.head", WIDTH, WIDTH)
    add_mlp("vision_model.head")
    tensors["vision_model.head.attention.in_proj_weight"] = rng.normal(0, 0.25, (3 * WIDTH, WIDTH))
    tensors["vision_model.head.attention.in_proj_bias"] = rng.normal(0, 0.1, 3 * WIDTH)
    tensors["vision_model.head.probe"] = rng.normal(size=(1, 1, WIDTH))
    tensors["text_model.embeddings.token_embedding.weight"] = rng.normal(
        size=(VOCABULARY_SIZE, WIDTH)
    )

    directory.mkdir(parents=True)
    save_file({k: v.astype("float32") for k, v in tensors.items()}, directory / "model.safetensors")
    tower = {"num_attention_heads": HEAD_COUNT}
    config = {"model_type": "siglip", "vision_config": tower, "text_config": tower}
    (directory / "config.json").write_text(json.dumps(config))
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    tokenizer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a photo of a red green blue.", "the quick brown fox jumps"]),
        model_writer=tokenizer,
        vocab_size=VOCABULARY_SIZE,
        model_type="bpe",
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    (directory / "tokenizer.model").write_bytes(tokenizer.getvalue())
    return directory
