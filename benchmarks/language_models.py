"""The files of language.py's models, each made when it is first needed."""

import json
import logging
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}


@dataclass(frozen=True)
class Model:
    size: str
    folder: Path

    @property
    def name(self) -> str:
        return f"SmolLM2-{self.size}"

    def onnx(self, precision: str, *, last_logits: bool = False) -> Path:
        """The folder from onnxruntime-genai's builder. With `last_logits`, a prompt costs that engine less."""
        path = self.folder / f"{self.name}-{precision}{'-last-logits' * last_logits}"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=self.folder) as draft:
                command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODELS[self.size]]
                command += ["-p", precision, "-e", "cpu", "-o", f"{draft}/model", "-c", self.folder / "hub"]
                options = ["hf_token=false", *["prune_lm_head=true"] * last_logits]
                subprocess.run([*command, "--extra_options", *options], check=True, stdout=sys.stderr)
                Path(draft, "model").rename(path)
        return path

    def gguf(self) -> Path:
        """Every matrix has 4 bits, as in the ONNX file. By default llama.cpp would give the tied embedding more."""
        if not (path := self.folder / f"{self.name}-q4_0.gguf").exists():
            import llama_cpp

            logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
            with tempfile.TemporaryDirectory(dir=self.folder) as draft:
                wide, narrow = Path(draft, "wide.gguf"), Path(draft, "narrow.gguf")
                _write_gguf(self.pytorch(), wide)
                parameters = llama_cpp.llama_model_quantize_default_params()
                parameters.ftype, parameters.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
                if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), parameters):
                    raise SystemExit(f"llama.cpp cannot quantise {self.name}")
                narrow.rename(path)
        return path

    def pytorch(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(MODELS[self.size], cache_dir=self.folder / "hub", dtype="float32")

    def config(self) -> dict:
        return json.loads((self.onnx("int4") / "genai_config.json").read_text())["model"]

    def weight_bytes(self, precision: str) -> int:
        return (self.onnx(precision) / "model.onnx.data").stat().st_size

    def step_bytes(self, library: Path, length: int) -> int:
        """What a step must read: the library without the rotary tables, and a float32 cache of `length` tokens."""
        config = self.config()
        decoder = config["decoder"]
        rows = 2 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * length - config["context_length"]
        return library.stat().st_size + 4 * rows * decoder["head_size"]

    def feeds(self, ids: list[int]) -> dict[str, np.ndarray]:
        """For one run over all the tokens, from an empty cache."""
        decoder = self.config()["decoder"]
        empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
        layers = range(decoder["num_hidden_layers"])
        caches = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
        return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64), **caches}


def _write_gguf(network, path: Path) -> None:
    """Write a Llama in float32, with no tokenizer."""
    import gguf

    config, file = network.config, gguf.GGUFWriter(path, "llama")
    for add, value in [
        (file.add_tokenizer_model, "none"),
        (file.add_vocab_size, config.vocab_size),
        (file.add_block_count, config.num_hidden_layers),
        (file.add_embedding_length, config.hidden_size),
        (file.add_feed_forward_length, config.intermediate_size),
        (file.add_head_count, config.num_attention_heads),
        (file.add_head_count_kv, config.num_key_value_heads),
        (file.add_context_length, config.max_position_embeddings),
        (file.add_rope_freq_base, config.rope_parameters["rope_theta"]),
        (file.add_layer_norm_rms_eps, config.rms_norm_eps),
    ]:
        add(value)
    # transformers rotates a head's element n with the one half a head later, and llama.cpp rotates neighbours.
    interleaved = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        weights = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = weights.reshape(-1, config.head_dim, config.hidden_size)
            weights = heads.take(interleaved, axis=1).reshape(weights.shape)
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
