"""Chooses the limits that the user left open."""

from jaxllm.base.errors import InvalidArgument, OutOfMemory
from jaxllm.base.options import Options
from jaxllm.base.splits import check_axes, held_layers
from jaxllm.engine.pages import pages_for
from jaxllm.engine.step import ONE_TABLE, PAGE_SIZE, Limits, PageLayout
from jaxllm.engine.tables import pages_needed
from jaxllm.mesh.plan import ShardPlan
from jaxllm.models.config import ModelConfig
from jaxllm.models.registry import build_model
from jaxllm.planning.paging import choose_layout, longest_sequence

SCRIPT_TOKENS = 16384
ROOMY_TOKENS = 4096  # less KV cache than this, or than the model's context, is a last resort
_STEP_TOKENS, _RUNNING = 2048, 256  # an accelerator's defaults


def layers_to_hold(options: Options, config: ModelConfig) -> range:
    held = held_layers(options.layers, config.num_hidden_layers)
    if options.draft_model and len(held) < config.num_hidden_layers:
        raise InvalidArgument(
            f"draft_model needs the whole model to check its guesses, but layers is {held.start}:{held.stop} of "
            f"{config.num_hidden_layers}; leave one out",
            param="draft_model",
        )
    return held


def check_axes_of(options: Options, config: ModelConfig) -> None:
    check_axes(dict(options.partition_rules or ()), build_model(config).axis_sizes())


def check_context(options: Options, config: ModelConfig) -> None:
    """And the rest of what `options` ask of a model, whatever its mesh."""
    check_axes_of(options, config)
    context, limit, pool = options.max_context, config.max_position_embeddings, options.kv_cache_tokens
    if context and context > limit and not config.alibi:  # ALiBi has no table or training length to run out of
        raise InvalidArgument(f"max_context is {context}, but the model's limit is {limit}; lower max_context")
    slides = choose_layout(config, [layers_to_hold(options, config)]).sliding  # then it depends on the mesh
    if context and pool and context > pool and not slides:
        raise InvalidArgument(
            f"max_context is {context}, but kv_cache_tokens is {pool}; lower the one or raise the other"
        )


def scratch_bytes(options: Options, config: ModelConfig, plan: ShardPlan) -> int:
    """What the largest steps need on an accelerator beside weights and KV cache, as an estimate."""
    width, hidden = {axis: split.width for axis, split in plan.splits.items()}, config.hidden_size
    matrices = [d for d in build_model(config).declarations().values() if d.columns and d.place == "layers"]
    widest = max(sum(width[axis] for axis in matrix.rows) for matrix in matrices)
    tokens, size = options.max_step_tokens or _STEP_TOKENS, 4 if options.dtype == "float32" else 2
    layer = widest * (4 * tokens + size * hidden)  # the widest product, and its matrix, copied or unpacked
    if config.mixture:  # each choice of an expert has its own input and results, both sorted and not
        layer = max(layer, tokens * config.mixture.chosen * (12 * hidden + 20 * width["expert_mlp"]))
    rows, states = min(max(options.max_running or _RUNNING, 64), tokens), 4 * tokens * hidden
    logits = 4 * rows * config.vocab_size * plan.has_head
    twins = options.kernels == "xla"
    head = size * hidden * width["vocab"] * (plan.has_head and twins)  # it is copied too
    temporary = max(4 * states + max(layer, head + logits), (7 if twins else 4) * logits)  # the step's or the sampler's
    in_flight = (plan.shape.stages + 1) * (logits + 2 * states)
    return temporary + in_flight + 4 * states  # the last is for each size of step's blank inputs


def kv_tokens_for(options: Options, layout: PageLayout, stages: int, cpu: bool, context: int) -> int:
    """The smallest `kv_cache_tokens` that holds one sequence of `context` tokens."""
    return -(-pages_needed(layout, context, _ahead(options, stages, cpu)) // layout.tables) * PAGE_SIZE


def longest_context(options: Options, layout: PageLayout, stages: int, cpu: bool, kv_tokens: int, limit: int) -> int:
    """The longest sequence, up to `limit`, that a pool of `kv_tokens` holds."""
    blocks = pages_for(kv_tokens)
    longest = longest_sequence(layout, blocks * layout.tables, _ahead(options, stages, cpu), limit + PAGE_SIZE)
    return min(longest if longest > blocks * PAGE_SIZE else kv_tokens, limit)


def choose_limits(
    options: Options,
    config: ModelConfig,
    stages: int,
    cpu: bool,
    room: int,
    serving: bool,
    layout: PageLayout = ONE_TABLE,
) -> Limits:
    """`room` is how many tokens of KV cache would fill all the free memory of the fullest device."""
    step_tokens, running = step_sizes(options, cpu).values()
    context = options.max_context or config.max_position_embeddings
    if (tokens := options.kv_cache_tokens) is None:
        most = _coarse(room // 8, 3) if cpu else _coarse(room * 17 // 20, 6)  # a CPU's memory is shared with the rest
        tokens = min(SCRIPT_TOKENS, room // 4 if cpu else max(_coarse(room // 4, 3), min(most, ROOMY_TOKENS)))
        if serving:
            tokens = max(tokens, most)
        least = options.max_context or PAGE_SIZE  # which even a session reaches, if there is room
        least = least if least <= room else kv_tokens_for(options, layout, stages, cpu, least)
        tokens = max(min(tokens, max(running * context, SCRIPT_TOKENS)), least)
    if tokens > room:
        smaller = "" if options.kv_dtype == "int8" else "set kv_dtype to int8, "
        raise OutOfMemory(
            f"a KV cache of {tokens} tokens does not fit in the free memory, which holds {room}; "
            f"lower kv_cache_tokens and max_context, {smaller}quantize the model, or use more devices"
        )
    longest = longest_context(options, layout, stages, cpu, tokens, context)
    if options.max_context and longest < context:
        raise InvalidArgument(
            f"max_context is {context}, but kv_cache_tokens is {tokens}, which holds a sequence of {longest} tokens; "
            f"lower max_context, or raise kv_cache_tokens to {kv_tokens_for(options, layout, stages, cpu, context)}"
        )
    pages, short = pages_for(tokens) * layout.tables, short_length(config)
    return Limits(pages, longest, running, step_tokens, stages, layout=layout, short_length=short)


def short_length(config: ModelConfig) -> int:
    """The most tokens in a sequence with LongRoPE's short factors, or 0 without LongRoPE."""
    return max((rope.short_length for rope in config.layer_ropes or (config.rope,) if rope), default=0)


def step_sizes(options: Options, cpu: bool) -> dict[str, int]:
    """The two options that a step's scratch space grows with, as given or by default."""
    tokens = _step_tokens(options, cpu)
    return {"max_step_tokens": tokens, "max_running": min(options.max_running or (64 if cpu else _RUNNING), tokens)}


def _coarse(tokens: int, bits: int) -> int:
    """Rounded up to so many. Free memory differs from start to start, and a pool's size is part of its programs."""
    return tokens + -tokens % (1 << max(tokens.bit_length() - bits, 0))


def _step_tokens(options: Options, cpu: bool) -> int:
    return options.max_step_tokens or (256 if cpu else _STEP_TOKENS)


def _ahead(options: Options, stages: int, cpu: bool) -> int:
    return Limits(1, 1, 1, _step_tokens(options, cpu), stages).ahead
