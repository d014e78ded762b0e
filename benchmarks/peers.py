"""Times generation beside llama.cpp and `transformers`, in turns on the same GPU or CPU threads.

    pip install llama-cpp-python torch transformers
    python benchmarks/peers.py MODEL... --gguf FILE.gguf --transformers OWNER/NAME

Each engine reads one prompt of random tokens, and draws its attempts together at a temperature of
1, through any EOS. A ratio is to the first peer. The time includes the prompt, and no compiling.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import calm_jax
from calm_jax.bench.inference import GenerationJob
from calm_jax.bench.models import Subject
from calm_jax.cli.output import columns
from calm_jax.core.types import compute_dtype
from calm_jax.decode.sampler import Sampler

Run = Callable[[], tuple[float, float]]  # the seconds for the prompt, and for all the work
Engine = Callable[[list[int], int, int], Run]  # of the prompt, the attempts and the new tokens

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def ours(name: str, weight_dtype: str | None) -> Engine:
    model = calm_jax.load(name, param_dtype=weight_dtype, for_decoding=True).model

    def prepare(prompt: list[int], attempts: int, new: int) -> Run:
        work = GenerationJob(
            Subject(name, model, None), np.array([prompt] * attempts), new, Sampler()
        )

        def run() -> tuple[float, float]:
            seconds = work.run()
            return work.splits[-1][0], seconds

        return run

    return prepare


def llama_cpp(file: str) -> Engine:
    """Its batched interface, in which the attempts share the prompt's cache."""
    import llama_cpp as api

    api.Llama(file, vocab_only=True, verbose=False)  # starts the back end, and quiets its log
    model = api.llama_model_load_from_file(file.encode(), api.llama_model_default_params())

    def prepare(prompt: list[int], attempts: int, new: int) -> Run:
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max = len(prompt) + attempts * new, attempts
        options.n_threads = options.n_threads_batch = THREADS
        options.kv_unified = True
        context = api.llama_init_from_model(model, options)
        batch = api.llama_batch_init(max(len(prompt), attempts), 0, 1)
        sampler = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(sampler, api.llama_sampler_init_dist(0))

        def read(entries: list[tuple[int, int, int, bool]]) -> None:
            for i, (token, position, sequence, wanted) in enumerate(entries):
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.n_tokens = len(entries)
            status = api.llama_decode(context, batch)
            if status:
                raise RuntimeError(f"llama_decode failed with {status}")

        def run() -> tuple[float, float]:
            memory = api.llama_get_memory(context)
            api.llama_memory_clear(memory, False)
            start = time.perf_counter()
            read([(token, i, 0, i == len(prompt) - 1) for i, token in enumerate(prompt)])
            for attempt in range(1, attempts):
                api.llama_memory_seq_cp(memory, 0, attempt, -1, -1)
            reading = time.perf_counter() - start
            tokens = [api.llama_sampler_sample(sampler, context, -1) for _ in range(attempts)]
            for position in range(len(prompt), len(prompt) + new - 1):
                read([(token, position, i, True) for i, token in enumerate(tokens)])
                tokens = [api.llama_sampler_sample(sampler, context, i) for i in range(attempts)]
            return reading, time.perf_counter() - start

        return run

    return prepare


def transformers(name: str) -> Engine:
    """A plain loop in our compute dtype that reads the prompt once, which `generate` would not."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    device = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")
    dtype = getattr(torch, compute_dtype().name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def now() -> float:
        """Once the device has done all that it was asked to."""
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def prepare(prompt: list[int], attempts: int, new: int) -> Run:
        @torch.inference_mode()
        def run() -> tuple[float, float]:
            start = now()
            output = model(torch.tensor([prompt], device=device), logits_to_keep=1)
            cache = output.past_key_values
            cache.batch_repeat_interleave(attempts)
            reading = now() - start
            first = output.logits[0, -1].float().softmax(-1)
            tokens = torch.multinomial(first, attempts, True)[:, None]
            for _ in range(new - 1):
                logits = model(tokens, past_key_values=cache).logits[:, -1]
                tokens = torch.multinomial(logits.float().softmax(-1), 1)
            return reading, now() - start

        return run

    return prepare


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", help="anything that calm_jax.load takes")
    parser.add_argument("--gguf", action="append", default=[], help="for llama.cpp")
    parser.add_argument("--transformers", action="append", default=[], help="a folder or a name")
    parser.add_argument("--weight-dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--attempts", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-length", type=int, default=200)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the GPU too
    engines = {
        **{f"llama.cpp {file}": llama_cpp(file) for file in options.gguf},
        **{f"transformers {name}": transformers(name) for name in options.transformers},
        **{f"calm-jax {name}": ours(name, options.weight_dtype) for name in options.models},
    }
    prompt = np.random.default_rng(0).integers(256, size=options.prompt_length).tolist()
    rows = [["Attempts", "Engine", "Prompt, ms", "Step, ms", "Tokens/s", "Ratio", "Its range"]]
    for attempts in options.attempts:
        runs = [prepare(prompt, attempts, options.new_tokens) for prepare in engines.values()]
        times = np.array([[run() for run in runs] for _ in range(1 + options.repeats)])[1:]
        for name, own in zip(engines, times.swapaxes(0, 1), strict=True):
            (reading, seconds), ratios = np.median(own, 0), times[:, 0, 1] / own[:, 1]
            rows.append(
                [
                    str(attempts),
                    name,
                    f"{1e3 * reading:,.0f}",
                    f"{1e3 * (seconds - reading) / options.new_tokens:.1f}",
                    f"{attempts * options.new_tokens / seconds:,.1f}",
                    f"{statistics.median(ratios):.2f}×",
                    f"{ratios.min():.2f} to {ratios.max():.2f}",
                ]
            )
    print(f"{jax.devices()[0].device_kind}, {THREADS} threads, {compute_dtype().name}")
    print(f"{options.new_tokens} new tokens after {options.prompt_length}")
    print(columns(rows))


if __name__ == "__main__":
    main()
