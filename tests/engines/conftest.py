import json
import os
import subprocess

import pytest

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "vocab_size": 512,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "dtype": "float32",
}


@pytest.fixture(scope="session")
def wide_cache(tmp_path_factory):
    """A synthetic model whose cache takes 48 KiB a token, and which computes little."""
    folder = tmp_path_factory.mktemp("wide")
    (folder / "shape.json").write_text(json.dumps(LLAMA))
    words = [os.environ["SSD_BENCH"], "synth", "shape.json", "--out", "model"]
    subprocess.run(words, cwd=folder, check=True)
    return folder / "model"
