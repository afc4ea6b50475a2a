# /// script
# requires-python = "==3.11.*"
# dependencies = ["torch", "transformers==5.27.1", "mlx-lm==0.32.2", "mlx[cpu]==0.32.2"]
# ///
"""Train the embedded `demo` checkpoint and convert it to 8 bits with mlx-lm.

Run it with `uv run scripts/train_demo.py assets/demo`. The text is the prose of CPython's
`pydoc_data` package and standard library docstrings (Python Software Foundation License).
"""

import argparse
import ast
import hashlib
import math
import re
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

try:
    import torch
    from mlx_lm import convert
    from tokenizers import ByteLevelBPETokenizer
    from transformers import NemotronHConfig, NemotronHForCausalLM, PreTrainedTokenizerFast
except ImportError as missing:
    raise SystemExit(f"{missing.name} is missing: run this script with `uv run`") from missing

VOCABULARY, SEQUENCE, BATCH, PEAK_RATE = 1024, 256, 6, 4e-3
SHIPPED = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
SKIPPED_FOLDERS = {"site-packages", "test", "tests", "idlelib", "lib2to3"}


def documents() -> Iterator[str]:
    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if SKIPPED_FOLDERS.isdisjoint(path.relative_to(library).parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    yield ast.get_docstring(node) or ""


def prose() -> str:
    """The distinct paragraphs that are sentences rather than code, tables or addresses."""
    paragraphs = (" ".join(p.split()) for text in documents() for p in text.split("\n\n"))
    sentences = re.compile(r"[A-Z][A-Za-z0-9 ,.;:'\"()_-]{40,}\.")
    return " ".join(dict.fromkeys(p for p in paragraphs if sentences.fullmatch(p)))


def new_model() -> NemotronHForCausalLM:
    mamba, attention = "linear_attention", "full_attention"
    config = NemotronHConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        layers_block_type=[mamba, "mlp", mamba, attention, mamba, "moe"],
        mamba_num_heads=16,
        mamba_head_dim=16,
        ssm_state_size=32,
        n_groups=2,
        chunk_size=32,  # Faster to train; the chunk size does not change the function.
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        intermediate_size=384,
        n_routed_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        moe_shared_expert_intermediate_size=256,
        max_position_embeddings=131072,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    return NemotronHForCausalLM(config)


def train(model: NemotronHForCausalLM, ids: torch.Tensor, seconds: float) -> None:
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    started, step = time.monotonic(), 0
    model.train()
    while (progress := (time.monotonic() - started) / seconds) < 1:
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = PEAK_RATE * min(1, step / 40) * (1 + math.cos(math.pi * progress)) / 2
        starts = torch.randint(len(ids) - SEQUENCE, (BATCH,))
        batch = torch.stack([ids[start : start + SEQUENCE] for start in starts])
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.eval()


def export(model: NemotronHForCausalLM, tokenizer: PreTrainedTokenizerFast, out: Path) -> None:
    model.config.chunk_size = 128
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        trained, converted = Path(scratch, "trained"), Path(scratch, "converted")
        model.to(torch.bfloat16).save_pretrained(trained)
        tokenizer.save_pretrained(trained)
        convert(str(trained), str(converted), quantize=True, q_bits=8, q_group_size=64)
        for name in SHIPPED:
            shutil.copyfile(converted / name, out / name)
    sums = (f"{hashlib.sha256((out / n).read_bytes()).hexdigest()}  {n}\n" for n in SHIPPED)
    (out / "SHA256SUMS").write_text("".join(sums))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=15)
    args = parser.parse_args()

    torch.manual_seed(0)
    text = prose()
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([text], VOCABULARY, special_tokens=["<|end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|end|>")
    ids = torch.tensor(tokenizer.encode(text))
    print(f"{len(text)} characters, {len(ids)} tokens", flush=True)

    model = new_model()
    train(model, ids, args.minutes * 60)
    opening = torch.tensor([tokenizer.encode("The function returns")])
    print(tokenizer.decode(model.generate(opening, max_new_tokens=40, do_sample=False)[0]))
    export(model, tokenizer, args.out)


if __name__ == "__main__":
    main()
