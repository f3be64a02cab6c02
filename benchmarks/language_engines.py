"""One engine of language.py in a process of its own: `language_engines.py ENGINE PATH THREADS`.

For each line "PROMPT NEW" on stdin, it generates NEW tokens greedily after a seeded prompt of PROMPT tokens. It answers
with a line of JSON: when it began and when each token came, by the system's clock, and its memory in megabytes.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

# Takes the prompt and the count of new tokens, and allocates its cache. The iterator then does the work that is timed.
Generate = Callable[[list[int], int], Iterator[int]]


def open_burnish(path: str, threads: int) -> Generate:
    import burnish

    session = burnish.load(path).session(threads)
    return lambda prompt, count: burnish.generate(session, prompt, max_new_tokens=count)


def open_genai(path: str, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def tokens(generator, prompt: list[int], count: int) -> Iterator[int]:
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        parameters, length = genai.GeneratorParams(model), len(prompt) + count
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        return tokens(genai.Generator(model, parameters), prompt, count)

    return generate


def open_llama(path: str, threads: int, flash_attention: bool) -> Generate:
    """Through the C interface, which has no cost of Python's to speak of and needs no tokenizer."""
    import logging

    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama.llama_backend_init()
    if not (model := llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())):
        raise SystemExit(f"llama.cpp cannot load {path}")
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def tokens(context, new: list[int], count: int) -> Iterator[int]:
        for _ in range(count):
            ids = (llama.llama_token * len(new))(*new)
            if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(new))):
                raise SystemExit("llama.cpp failed to decode")
            new = [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())]
            yield new[0]
        llama.llama_free(context)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = len(prompt) + count
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(flash_attention)
        return tokens(llama.llama_init_from_model(model, parameters), prompt, count)

    return generate


ENGINES = {
    "burnish": open_burnish,
    "onnxruntime-genai": open_genai,
    "llama.cpp": partial(open_llama, flash_attention=False),
    "llama.cpp, flash attention": partial(open_llama, flash_attention=True),
}


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def main(engine: str, path: str, threads: str) -> None:
    generate = ENGINES[engine](path, int(threads))
    for line in sys.stdin:
        length, count = map(int, line.split())
        tokens = generate(np.random.default_rng(0).integers(1000, 30000, length).tolist(), count)
        start, arrivals, resident = time.monotonic(), [], {}
        for _ in tokens:
            arrivals.append(time.monotonic())
            if len(arrivals) % 100 == 0:
                resident[len(arrivals)] = megabytes("VmRSS")
        del tokens  # Its cache must go before the next is made.
        print(json.dumps({"start": start, "arrivals": arrivals, "resident": resident, "peak": megabytes("VmHWM")}))
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
