"""One sample through transformers on the CPU."""

import sys
import tempfile
from pathlib import Path

import worker_lines

try:
    import for_transformers
    import torch
    import transformers
except ImportError as missing:
    raise SystemExit(f"{missing.name} is missing: run `harness/setup`") from missing

DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def mark_scans(model: torch.nn.Module) -> None:
    """Prints a marker whenever the model's own PyTorch scan builds its decay matrices."""
    source = sys.modules[type(model).__module__]
    segment_sum, markers = source.segment_sum, worker_lines.Markers()

    def marked(steps: torch.Tensor) -> torch.Tensor:
        if steps.ndim == 4:  # [batch, heads, chunks, chunk length]
            release = f"transformers {transformers.__version__}"
            markers.add(f"{release} scanned {steps.shape[2]} chunks of {steps.shape[3]}")
        return segment_sum(steps)

    vars(source)["segment_sum"] = marked


def main() -> None:
    args = worker_lines.parser(__doc__).parse_args()
    phases = worker_lines.Phases()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = for_transformers.prepare(args.model, Path(scratch))
        dtype = torch.float32 if args.f32 else "auto"
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
        mark_scans(model)
        cache_name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
        cache: dict[str, object] = {}

        def feed(ids: list[int]) -> list[float]:
            output = model(input_ids=torch.tensor([ids]), use_cache=True, logits_to_keep=1, **cache)
            cache[cache_name] = output[cache_name]
            logits: list[float] = output.logits[0, -1].tolist()
            return logits

        worker_lines.run_sample(
            args,
            phases,
            feed,
            dtype=DTYPES[model.dtype],
            weights_bytes=sum(tensor.nbytes for tensor in model.parameters()),
            engine={"name": "transformers", "version": transformers.__version__, "device": "CPU"},
        )


if __name__ == "__main__":
    main()
