"""A fine-tuning's peak memory, from the sizes in the model's `config.json`. Loads without torch."""

from typing import Any

from runyard.base.errors import RunyardError
from runyard.recipes.llm.settings import CPU_PASS_TOKENS, GPU_PASS_TOKENS, LEAN_UNDER_LORA, RANK, LLMSettings
from runyard.train.memory import Estimate, moments

_RUNTIME = 600 * 2**20  # Python, PyTorch, transformers and the launcher
_LOGITS_AT_ONCE = 2**24
_SLACK = 1.25  # on memory that comes and goes, since the allocator cannot reuse every gap


def estimate(config: LLMSettings, precision: str | None) -> Estimate | None:
    """For a conversation that fills the context. None if the model is out of reach, or unlike Llama."""
    try:
        sizes = _sizes(config)
        return _estimate(config, sizes.get("text_config") or sizes, precision or config.train.precision)
    except (RunyardError, KeyError, TypeError):
        return None


def _sizes(config: LLMSettings) -> dict[str, Any]:
    from runyard.base.places import is_url
    from runyard.recipes.llm.origin import origin_of, read_json
    from runyard.train.weights.source import Source

    if not config.train.init_from or is_url(config.train.init_from):
        return {}
    origin = origin_of(Source.named(config.train.init_from))
    return read_json(Source(origin.definition, "", is_checkpoint=False), "config.json")


def _estimate(config: LLMSettings, sizes: dict[str, Any], precision: str) -> Estimate:
    width, layers, heads = sizes["hidden_size"], sizes["num_hidden_layers"], sizes["num_attention_heads"]
    head_size = sizes.get("head_dim") or width // heads
    queries, keys = heads * head_size, (sizes.get("num_key_value_heads") or heads) * head_size
    experts = sizes.get("num_local_experts") or sizes.get("num_experts") or 1
    inner = sizes.get("moe_intermediate_size") or sizes["intermediate_size"]
    table = sizes["vocab_size"] * width
    is_tied = sizes.get("tie_word_embeddings", sizes.get("model_type", "").startswith(("gemma", "smollm")))
    block = width * (2 * queries + 2 * keys + 3 * inner * experts + 2)
    parameters = (2 - is_tied) * table + layers * block + width

    model, train, optim, parallel = config.model, config.train, config.optim, config.parallel
    size = 2 if precision in ("bf16", "fp16") else 4
    shards = (parallel.data or 1) if parallel.shard else 1
    trained, frozen = parameters, 0
    if model.lora:
        sides = 4 * width + 2 * queries + 2 * keys + 3 * (width + inner) * experts
        trained, frozen = (model.lora.rank or RANK) * sides * layers, parameters
    lasting = (size * frozen + 4 * trained * (1 + moments(optim.name, optim.beta1, optim.momentum))) / shards
    passing_weights = (4 + 2 * (size == 2)) * trained  # gradients, and autocast's copies

    context = min(model.context, sizes.get("max_position_embeddings") or model.context)
    usual = GPU_PASS_TOKENS if train.device == "cuda" else CPU_PASS_TOKENS
    tokens = max(context * (2 if config.objective == "dpo" else 1), model.pass_tokens or usual)
    active = inner * (sizes.get("num_experts_per_tok") or 1)
    wide = 2 if model.lora and sizes.get("model_type") in LEAN_UNDER_LORA else 4
    kept = tokens * size * ((4 if model.lora else 6) * width + 3 * queries + 2 * keys + wide * active)
    activations = layers * (tokens * size * width if train.activation_checkpointing else kept) + kept
    loss = 4 * _LOGITS_AT_ONCE + (0 if model.lora else 4 * table)
    memory = _RUNTIME + lasting + passing_weights + _SLACK * (activations + loss)
    return Estimate(parameters, round(memory), tokens // context // (2 if config.objective == "dpo" else 1))
