"""Slow and obvious versions of what the package computes. They share no code with it."""

import copy

import torch


def sees(parents, anchors, block_size, positions, window=None):
    """The rule of the layout, one pair of slots at a time."""

    def line(token):
        return [] if token < 0 else [token, *line(parents[token])]

    slots = [("token", i) for i in range(len(parents))]
    slots += [("mask", j) for j in range(len(anchors)) for _ in range(block_size)]
    table = torch.zeros(len(slots), len(slots), dtype=torch.bool)
    for q, (kind, i) in enumerate(slots):
        viewpoint = i if kind == "token" else anchors[i]
        for k, (other_kind, j) in enumerate(slots):
            if other_kind == "mask":
                table[q, k] = kind == "mask" and i == j
            elif j in line(viewpoint):
                table[q, k] = window is None or positions[viewpoint] - positions[j] < window
    return table


def block_logits(model, prefix):
    """Returns the (block_size, vocabulary) logits of one block after `prefix`, from a copy of the stock model."""
    return _with_block(model, prefix).logits[0, len(prefix) :]


def block_states(model, prefix):
    return _with_block(model, prefix, output_hidden_states=True).hidden_states[-1][0, len(prefix) :]


def _with_block(model, prefix, **options):
    stock, size, length = copy.deepcopy(model.backbone), model.config.block_size, len(prefix)
    for group, update in zip(model.drafter.updates.groups, model.drafter.updates(), strict=True):
        for name, up in zip(group, update.up.split(update.outputs), strict=True):

            def add_update(layer, inputs, output, weight=up @ update.down):
                return torch.cat([output[:, :length], output[:, length:] + inputs[0][:, length:] @ weight.T], dim=1)

            stock.base_model.get_submodule(name).register_forward_hook(add_update)
    embeds = torch.cat([stock.get_input_embeddings()(prefix), model.drafter.mask_embeddings.weight])[None]
    seen = sees(list(range(-1, length - 1)), [length - 1], size, range(length))
    mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[None, None]
    return stock(inputs_embeds=embeds, attention_mask=mask, **options)


def losses(model, ids, labels):
    """Returns the summed AR and diffusion losses of one unpadded row, and its number of labels."""
    size, share = model.config.block_size, model.config.distillation
    ar = model.backbone(ids[None]).logits[0].log_softmax(-1)
    counted = [i for i in range(1, len(ids)) if labels[i] != -100]
    blocks = {j: block_logits(model, ids[: j * size]).log_softmax(-1) for j in {i // size for i in counted}}
    ar_loss = diffusion_loss = 0
    for i in counted:
        slot = blocks[i // size][i % size]
        ar_loss -= ar[i - 1, labels[i]]
        diffusion_loss -= (1 - share) * slot[labels[i]] + share * (ar[i - 1].exp() * slot).sum()
    return ar_loss, diffusion_loss, len(counted)


def line_loss(model, ids):
    """Returns the mean diffusion loss of one row, all of it labelled, under a head with a reach and no distillation."""
    size, reach, head = model.config.block_size, model.config.head_reach, model.drafter.head
    tokens, embeds = model.backbone.base_model(ids[None])[0][0], model.get_input_embeddings()(ids)
    blocks = {start: block_states(model, ids[:start]) for start in range(0, len(ids), size)}

    def loss(state, index):
        return -model.get_output_embeddings()(state).log_softmax(0)[ids[index]]

    lines = [(root, [], 0.25 / (len(ids) - 1)) for root in range(1, len(ids))]
    for start, masks in blocks.items():
        lines += [(start + used - 1, list(masks[used:]), 0.5**used / len(blocks)) for used in range(1, size)]
    terms = []
    for root, masks, weight in lines:
        state = tokens[root - 1] if 0 < root < len(ids) else None
        for level, mask in enumerate(masks + [torch.zeros_like(tokens[0])] * reach):
            if state is not None and root + level + 1 < len(ids):
                state = head(mask, state, embeds[root + level])
                terms.append((weight * 0.7**level, loss(state, root + level + 1)))
    alone = [loss(blocks[i - i % size][i % size], i) for i in range(1, len(ids)) if i // size % 4 == 0]
    return 0.9 * sum(w * own for w, own in terms) / sum(w for w, _ in terms) + 0.1 * sum(alone) / len(alone)
