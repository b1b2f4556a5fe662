"""transformers, as the source of right answers. A test that calls these is skipped where it is not installed."""

import functools

import pytest


@functools.cache
def reference(model):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        str(model),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return loaded.eval().requires_grad_(False)


def reference_logits(model, ids):
    return reference(model)(pytest.importorskip("torch").tensor([ids])).logits[0].numpy()


def reference_greedy(model, ids, count, **options):
    """`count` tokens, past any end token."""
    prompt = pytest.importorskip("torch").tensor([ids])
    output = reference(model).generate(
        prompt, attention_mask=prompt * 0 + 1, max_new_tokens=count, do_sample=False, eos_token_id=None, **options
    )
    return output[0, len(ids) :].tolist()


def reference_layers(model, embeddings, layers=None, hidden=None):
    """Run a torch [tokens, width], and return the logits and each layer's output before the final norm.

    `hidden` takes the place of the input of `layers.start`.
    """
    loaded = reference(model)
    decoder = loaded.get_decoder()
    blocks = decoder.h if hasattr(decoder, "h") else decoder.layers
    outputs = []
    hooks = [
        block.register_forward_hook(
            lambda _, given, out: outputs.append((out[0] if isinstance(out, tuple) else out)[0])
        )
        for block in blocks
    ]
    if hidden is not None:
        hooks.append(blocks[layers.start].register_forward_pre_hook(lambda _, given: (hidden[None], *given[1:])))
    try:
        return loaded(inputs_embeds=embeddings[None], use_cache=False).logits[0], outputs
    finally:
        for hook in hooks:
            hook.remove()


def reference_embed(model, ids):
    return reference(model).get_input_embeddings()(pytest.importorskip("torch").tensor(ids))
