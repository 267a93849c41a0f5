import pytest
from transformers import LlamaConfig


@pytest.fixture(scope="package")
def llama_8b(tmp_path_factory, tokenizer):
    """The shape of Llama 3 8B, without weights."""
    folder = tmp_path_factory.mktemp("8b")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**sizes, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
