"""Decodes with a tensor-parallel Llama, in which each allreduce is fused with the next norm.

    torchrun --nproc-per-node 3 examples/python/llama.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The ranks must divide the model's key-value heads. Without `--model`, the model is small and random.
Rank 0 prints the tokens, and those that the whole model gives in one process.
"""

import argparse
import os

import torch
import torch.distributed
import transformers
from torch import Tensor

import hocket.torch

PROMPT = "The three largest cities in Europe are"


def load(name: str | None, ranks: int) -> tuple[transformers.LlamaForCausalLM, Tensor]:
    """Returns a model and the tokens of a prompt."""
    if name is not None:
        prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        return transformers.LlamaForCausalLM.from_pretrained(name), prompt.input_ids
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=256 * ranks,
        intermediate_size=512 * ranks,
        num_hidden_layers=4,
        num_attention_heads=4 * ranks,
        num_key_value_heads=2 * ranks,
        initializer_range=0.1,
    )
    return transformers.LlamaForCausalLM(config), torch.randint(1000, (1, 12))


def shard(model: transformers.LlamaForCausalLM, rank: int, ranks: int) -> None:
    """Keeps this rank's heads and its columns of each MLP, so each block gives a partial sum."""
    for name, weight in model.named_parameters():
        if "_proj." in name:
            dimension = 1 if "o_proj" in name or "down_proj" in name else 0
            weight.data = weight.data.chunk(ranks, dimension)[rank].clone()


def decode(
    model: transformers.LlamaForCausalLM,
    communicator: hocket.torch.Communicator,
    tokens: Tensor,
    count: int,
) -> list[int]:
    llama, eps, cache = model.model, model.config.rms_norm_eps, transformers.DynamicCache()
    next_norms = [layer.input_layernorm for layer in llama.layers[1:]] + [llama.norm]
    fused = communicator.allreduce_residual_rmsnorm
    decoded = []
    for _ in range(count):
        positions = cache.get_seq_length() + torch.arange(tokens.shape[1], device=tokens.device)
        residual = llama.embed_tokens(tokens)
        rotation = llama.rotary_emb(residual, positions[None])
        x = llama.layers[0].input_layernorm(residual)
        for layer, next_norm in zip(llama.layers, next_norms):
            x, _ = layer.self_attn(x, rotation, attention_mask=None, past_key_values=cache)
            x, residual = fused(x, residual, layer.post_attention_layernorm.weight, eps)
            x, residual = fused(layer.mlp(x), residual, next_norm.weight, eps)
        tokens = model.lm_head(x[:, -1:]).argmax(-1)
        decoded.append(int(tokens))
    return decoded


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.distributed.init_process_group("gloo")
    with hocket.torch.Communicator() as communicator:
        model, prompt = load(arguments.model, communicator.ranks)
        heads = model.config.num_key_value_heads or model.config.num_attention_heads
        if heads % communicator.ranks != 0:
            parser.error(f"the ranks must divide {heads} heads")
        model = model.to(communicator.device, getattr(torch, arguments.dtype)).eval()
        whole = prompt = prompt.to(communicator.device)
        if communicator.rank == 0:
            for _ in range(arguments.tokens):
                whole = torch.cat([whole, model(whole).logits[:, -1:].argmax(-1)], 1)
        shard(model, communicator.rank, communicator.ranks)
        decoded = decode(model, communicator, prompt, arguments.tokens)
        if communicator.rank == 0:
            print("one process:", *whole[0, prompt.shape[1] :].tolist())
            print("tensor-parallel:", *decoded)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
