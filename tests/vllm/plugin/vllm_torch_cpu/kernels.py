"""The functions of `vllm._cpu_ops` that a dense model needs, without speculative decoding, windows or penalties.

A batch's requests lie end to end from `starts`, and `slots` says where the runner keeps each one's state.
"""

from itertools import pairwise

import torch


def _requests(slots, starts):
    """Each request's slot, and the slice of the batch's tokens that are its own."""
    return zip(slots.tolist(), (slice(*ends) for ends in pairwise(starts.tolist())), strict=False)


def _size(span):
    return span.stop - span.start


def gather_block_table_cpu(block_table, output, slots, num_blocks, padded):
    output[:padded] = 0
    output[: len(slots)] = block_table[slots]


def compute_slot_mapping_cpu(block_table, mapping, slots, starts, positions, block_size, enabled, pad_slot_id):
    mapping.fill_(pad_slot_id)
    for slot, span in _requests(slots, starts) if enabled else ():
        if slot >= 0:
            mapping[span] = block_table[slot, positions[span] // block_size] * block_size + positions[span] % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_ids, prefill_lengths, computed):
    for slot, span in _requests(slots, starts):
        prompt = all_ids[slot, computed[slot] : prefill_lengths[slot]]
        if len(prompt):
            input_ids[span] = prompt[: _size(span)]
            following = prompt[_size(span) :][: len(next_tokens)]
            next_tokens[:, slot] = 0
            next_tokens[: len(following), slot] = following


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, span) in enumerate(_requests(slots, starts)):
        lengths[row] = computed[slot] + _size(span)
        positions[span] = torch.arange(computed[slot], lengths[row])


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prefill_lengths, *_):
    ends = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[ends[decoding]] = last_sampled[slots[decoding]].flatten().to(input_ids.dtype)
    return ends


def post_update_cpu(slots, computed, last_sampled, bins, sampled, counts, rejected, starts, all_ids, total_lengths):
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            for token in sampled[row, : counts[row]]:
                last_sampled[slot] = all_ids[slot, total_lengths[slot]] = token
                total_lengths[slot] += 1
                if bins is not None:
                    bins[slot, token] += 1
            computed[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.double().clone()
    for row, slot, position in zip(scores, slots.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[slot]):
            generator = torch.Generator().manual_seed((int(seeds[slot]) + 1_000_003 * position) % 2**63)
            row /= temperature if apply_temperature else 1
            row -= torch.empty_like(row).exponential_(generator=generator).log()
    return scores.argmax(dim=1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, mapping, *_, **__):
    """A cache is [blocks, heads, tokens, head size]."""
    tokens = (mapping >= 0).nonzero().flatten()
    blocks, offsets = mapping[tokens] // key_cache.shape[2], mapping[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[tokens], value[tokens]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for blocks, (length, span) in zip(block_table.long(), _requests(seq_lens, query_start_loc), strict=False):
        used = blocks[: -(-length // key_cache.shape[2])]
        keys, values = (cache[used].movedim(1, 0).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - _size(span), length)[:, None]
        heads = (tensor.float() for tensor in (query[span].movedim(1, 0), keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        output[span] = attended.movedim(0, 1)
