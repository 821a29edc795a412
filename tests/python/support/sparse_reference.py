"""Sparse attention in float64, straight from each method's definition.

It shares no code with fovea. Tensors are [B,S,H,D], and are never reordered: a token order is
only the number of the block that each token belongs to.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

BLOCK, TILE = 64, (4, 4, 4)
# Elements in a chunk of scores: few enough for the cache, or enough to fill a GPU.
_CHUNK = {"cpu": 2**21, "cuda": 2**25}
# How far fp32 may put a block's mean, and a dot product, relative to the size of their terms.
_MEAN_ERROR, _DOT_ERROR = 2**-21, 5e-5


@dataclass(frozen=True)
class Routes:
    """All [B,H,Nq,Nk]. Rounding may decide either way where |margin| is below `doubt`."""

    exact: torch.Tensor
    #: How far the deciding score lies above its boundary; infinite where no score decides.
    margin: torch.Tensor
    doubt: torch.Tensor

    @property
    def doubtful(self):
        return self.margin.abs() < self.doubt


def count_blocks(tokens, size=BLOCK):
    return -(-tokens // size)


def runs(tokens, device, size=BLOCK):
    """Each token's block, where blocks are runs of consecutive tokens."""
    return torch.arange(tokens, device=device) // size


def _coordinates(grid, device):
    axes = torch.meshgrid(*(torch.arange(side, device=device) for side in grid), indexing="ij")
    return [axis.flatten() for axis in axes]


def _grid_tiles(grid, tile, device):
    t, y, x = (axis // side for axis, side in zip(_coordinates(grid, device), tile, strict=True))
    return (t * count_blocks(grid[1], tile[1]) + y) * count_blocks(grid[2], tile[2]) + x


def _segment_tiles(segment, tile, device):
    """Each token's tile within the segment, and how many tiles there are."""
    if isinstance(segment, int):
        return runs(segment, device, math.prod(tile)), count_blocks(segment, math.prod(tile))
    return _grid_tiles(segment, tile, device), math.prod(map(count_blocks, segment, tile))


def tiles(grid, device, tile=TILE, prefix=()):
    """Each token's tile. Those of the prefix's dense segments come before those of any video."""
    segments, numbers, first = [*prefix, grid], {}, 0
    for i in sorted(range(len(segments)), key=lambda i: not isinstance(segments[i], int)):
        own, count = _segment_tiles(segments[i], tile, device)
        numbers[i], first = first + own, first + count
    return torch.cat([numbers[i] for i in range(len(segments))])


def _skilling(axes, bits):
    a = list(axes)
    for level in range(bits - 1, 0, -1):
        low = 2**level - 1
        for i in range(3):
            has_bit = (a[i] >> level) & 1 == 1
            exchanged = torch.where(has_bit, 0, (a[0] ^ a[i]) & low)
            a[i] = a[i] ^ exchanged
            a[0] = a[0] ^ torch.where(has_bit, low, exchanged)
    a[1] = a[1] ^ a[0]
    a[2] = a[2] ^ a[1]
    flip = torch.zeros_like(a[0])
    for level in range(1, bits):
        flip ^= ((a[2] >> level) & 1) * (2**level - 1)
    return [axis ^ flip for axis in a]


def curve(grid, token_order, device):
    """The raster indices of the grid's points, in the order "morton" or "hilbert"."""
    axes, bits = _coordinates(grid, device), max(1, math.ceil(math.log2(max(grid))))
    if token_order == "hilbert":
        axes = _skilling(axes, bits)
    key = torch.zeros_like(axes[0])
    for bit in range(bits):
        for place, axis in enumerate(reversed(axes)):
            key |= ((axis >> bit) & 1) << (3 * bit + place)
    return key.argsort()


def sol_blocks(tokens, device, token_order="native", grid=None, sink=None):
    """Each token's block. On a curve, the sink's tokens keep their places."""
    place = torch.arange(tokens, device=device)
    if token_order != "native":
        start, stop = sink or (0, 0)
        moving = place[(place < start) | (place >= stop)]
        place[moving[curve(grid, token_order, device)]] = moving
    return place // BLOCK


def key_bias(k, mask=None, kv_lengths=None):
    """[B,Sk]: what a key mask and lengths add to each key's scores. An absent key has -inf."""
    batch, keys = k.shape[:2]
    bias = k.new_zeros(batch, keys, dtype=torch.float64)
    if mask is not None:
        mask = mask.expand(batch, 1, 1, keys)[:, 0, 0]
        bias = bias.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    if kv_lengths is not None:
        past = torch.arange(keys, device=k.device) >= kv_lengths[:, None]
        bias = bias.masked_fill(past, -math.inf)
    return bias


def _by_head(x, heads):
    """Float64 [B,H,S,D], with each key head repeated for the query heads that use it."""
    return x.double().transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)


def pool(x, blocks, present=None):
    """The float64 [B,N,H,D] means of each block's present tokens, and the [B,N] counts of them."""
    if present is None:
        present = x.new_ones(x.shape[:2], dtype=torch.bool)
    batch, count = len(x), blocks.max().item() + 1
    x = x.double().masked_fill(~present[..., None, None], 0)
    sums = x.new_zeros(batch, count, *x.shape[2:]).index_add_(1, blocks, x)
    sizes = x.new_zeros(batch, count).index_add_(1, blocks, present.double())
    return sums / sizes.clamp(min=1)[..., None, None], sizes


def _rounded_means(x, blocks, heads, present=None, centred=False):
    """[B,H,N,D] means in x's type, and by how much each would change if it rounded otherwise."""
    means, error = pool(x, blocks, present)[0], _MEAN_ERROR * pool(x.abs(), blocks, present)[0]
    if centred:
        means = means - x.double().mean(1, keepdim=True)
        error = error + _MEAN_ERROR * x.double().abs().mean(1, keepdim=True)
    low, high = ((means + sign * error).to(x.dtype).double() for sign in (-1, 1))
    return _by_head(means.to(x.dtype), heads), _by_head(high - low, heads)


def _row_scores(q, k, rows, scale, causal, mask, kv_lengths):
    """Yields chunks of `rows`, each with its scaled and masked [B,H,rows,Sk] scores."""
    batch, queries, heads, _ = q.shape
    keys, bias = k.shape[1], key_bias(k, mask, kv_lengths)
    k = _by_head(k.masked_fill((bias == -math.inf)[..., None, None], 0), heads)
    lengths = keys if kv_lengths is None else kv_lengths[:, None, None, None]
    for chunk in rows.split(max(1, _CHUNK[q.device.type] // max(1, batch * heads * keys))):
        scores = scale * _by_head(q[:, chunk], heads) @ k.mT + bias[:, None, None]
        if causal:
            hidden = torch.arange(keys, device=q.device) > chunk[:, None] + lengths - queries
            scores.masked_fill_(hidden, -math.inf)
        yield chunk, scores


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _rows(q, rows):
    return (torch.arange(q.shape[1]) if rows is None else torch.as_tensor(rows)).to(q.device)


def routed_attention(
    q,
    k,
    v,
    routes,
    query_blocks,
    key_blocks,
    *,
    proxies=None,
    rows=None,
    scale=None,
    causal=False,
    mask=None,
    kv_lengths=None,
):
    """The output and the [B,H,rows] LSE, where each query sees the key blocks that `routes` names.

    With `proxies` (mean keys, mean values, [B,N] sizes) every other block stands in as one key.
    """
    heads, scale = q.shape[2], _scale(q, scale)
    absent = key_bias(k, mask, kv_lengths) == -math.inf
    values = _by_head(v.masked_fill(absent[..., None, None], 0), heads)
    if proxies is not None:
        mean_keys, log_sizes = _by_head(proxies[0], heads), proxies[2].log()[:, None, None]
        values = torch.cat([values, _by_head(proxies[1], heads)], 2)
    outs, lses = [], []
    for chunk, scores in _row_scores(q, k, _rows(q, rows), scale, causal, mask, kv_lengths):
        exact = routes[:, :, query_blocks[chunk]]
        scores.masked_fill_(~exact[..., key_blocks], -math.inf)
        if proxies is not None:
            stand_ins = scale * _by_head(q[:, chunk], heads) @ mean_keys.mT + log_sizes
            scores = torch.cat([scores, stand_ins.masked_fill(exact, -math.inf)], -1)
        lses.append(scores.logsumexp(-1))
        outs.append((scores.softmax(-1) @ values).masked_fill(lses[-1][..., None] == -math.inf, 0))
    return torch.cat(outs, 2).transpose(1, 2), torch.cat(lses, 2)


def _certain(exact):
    margin = torch.where(exact, math.inf, -math.inf)
    return Routes(exact, margin, torch.zeros_like(margin))


def pattern_routes(q, k, block_mask, block_size=BLOCK):
    """A pattern's head axis may also count key heads."""
    batch, queries, heads, _ = q.shape
    block_mask = block_mask[(None,) * (4 - block_mask.ndim)]
    block_mask = block_mask.repeat_interleave(heads // block_mask.shape[1], 1)
    sizes = (count_blocks(tokens, block_size) for tokens in (queries, k.shape[1]))
    return _certain(block_mask.expand(batch, heads, *sizes))


def pattern_attention(q, k, v, routes, block_size=BLOCK, summaries=None, **options):
    query_blocks, key_blocks = (runs(x.shape[1], x.device, block_size) for x in (q, k))
    proxies = None if summaries is None else (*summaries, key_blocks.bincount().double()[None])
    return routed_attention(q, k, v, routes, query_blocks, key_blocks, proxies=proxies, **options)


def read_bsr(indptr, indices, key_blocks):
    """The [B,H,Nq,Nk] pattern, and which [B,H,Nq] rows are malformed. Those rows are empty."""
    indices, pattern, malformed = indices.tolist(), [], []
    starts, stops = indptr[..., :-1], indptr[..., 1:]
    for start, stop in zip(starts.flatten().tolist(), stops.flatten().tolist(), strict=True):
        row = indices[start:stop]
        increasing = row == sorted(set(row) & set(range(key_blocks)))
        malformed.append(not (0 <= start <= stop <= len(indices) and increasing))
        pattern.append([not malformed[-1] and block in row for block in range(key_blocks)])
    pattern, malformed = (torch.tensor(x, device=indptr.device) for x in (pattern, malformed))
    return pattern.view(*starts.shape, -1), malformed.view(starts.shape)


def kept_tiles(sparsity, count):
    return min(max(math.ceil((1 - sparsity) * count), 1), count)


def _top_routes(query_means, key_means, kept):
    """The best `kept` blocks of each row. The means are as `_rounded_means` gives them."""
    (queries, q_step), (keys, k_step) = query_means, key_means
    scores = queries @ keys.mT + 0.0  # -0 becomes +0, and so sorts as a tie
    if kept >= scores.shape[-1]:
        return _certain(torch.ones_like(scores, dtype=torch.bool))
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    exact = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)

    def rival(highest, lowest):
        """The best score that is left out, for a kept tile; the worst that is kept, for another."""
        left_out = highest.masked_fill(exact, -math.inf).amax(-1, keepdim=True)
        worst_kept = lowest.masked_fill(~exact, math.inf).amin(-1, keepdim=True)
        return torch.where(exact, left_out, worst_kept)

    error = (q_step + _DOT_ERROR * queries.abs()) @ keys.abs().mT + queries.abs() @ k_step.mT
    boundary = rival(scores, scores)
    doubt = error + (rival(scores + error, scores - error) - boundary).abs()
    return Routes(exact, scores - boundary, doubt)


def vsa_routes(q, k, grid, sparsity, tile=TILE, prefix=(), reference_sparsity=None):
    blocks = tiles(grid, q.device, tile, prefix)
    queries, keys = (_rounded_means(x, blocks, q.shape[2]) for x in (q, k))
    counts = {int: [], tuple: []}
    for segment in (*prefix, tuple(grid)):
        counts[type(segment)].append(_segment_tiles(segment, tile, q.device)[1])
    dense, (*references, own) = sum(counts[int]), counts[tuple]
    other = sparsity if reference_sparsity is None else reference_sparsity
    kept = [dense, *(kept_tiles(other, count) for count in references), kept_tiles(sparsity, own)]
    regions = zip(*(x.split([dense, *references, own], 2) for x in keys), strict=True)
    parts = [vars(_top_routes(queries, *each)).values() for each in zip(regions, kept, strict=True)]
    routes = Routes(*(torch.cat(each, -1) for each in zip(*parts, strict=True)))
    routes.exact[:, :, :dense], routes.margin[:, :, :dense] = True, math.inf
    return routes


def sla_routes(q, k, sparsity, block):
    queries = _rounded_means(q, runs(q.shape[1], q.device, block[0]), q.shape[2])
    keys = _rounded_means(k, runs(k.shape[1], k.device, block[1]), q.shape[2], centred=True)
    count = count_blocks(k.shape[1], block[1])
    return _top_routes(queries, keys, max(math.floor((1 - sparsity) * count), 1))


def vsa_attention(q, k, v, routes, blocks, gate=None, fine_gate=None, *, rows=None, scale=None):
    """The gated output, and the fine stage's LSE. `blocks` has each token's tile."""
    rows = _rows(q, rows)
    out, lse = routed_attention(q, k, v, routes, blocks, blocks, rows=rows, scale=scale)
    if fine_gate is not None:
        out = out * fine_gate[:, rows]
    if gate is not None:
        means = (_by_head(pool(x, blocks)[0].to(x.dtype), q.shape[2]) for x in (q, k, v))
        queries, keys, values = means
        weights = (_scale(q, None) * queries[:, :, blocks[rows]] @ keys.mT).softmax(-1)
        out = out + (weights @ values).transpose(1, 2) * gate[:, rows]
    return out, lse


def sol_routes(q, k, blocks, tau, thresh_type, sink, *, scale=None, mask=None, kv_lengths=None):
    heads, c = q.shape[2], _scale(q, scale) * math.log2(math.e)
    present = key_bias(k, mask, kv_lengths) > -math.inf
    queries = _by_head(pool(q, blocks)[0], heads)
    keys, k_step = _rounded_means(k, blocks, heads, present)
    filled = (pool(k, blocks, present)[1] > 0)[:, None, None]
    share = filled.double() / filled.sum(-1, keepdim=True).clamp(min=1)  # of the statistics

    mean = share @ keys
    centred = keys - mean
    if thresh_type == "diag":
        variance = queries.square() @ (share @ centred.square()).mT
    else:
        covariance = (centred.mT * share) @ centred
        variance = (queries @ covariance * queries).sum(-1, keepdim=True)
    threshold = c * queries @ mean.mT + tau * (c**2 * variance.clamp(min=0) + 1e-6).sqrt()
    margin = c * queries @ keys.mT - threshold

    index = torch.arange(margin.shape[-1], device=q.device)
    in_sink = torch.zeros_like(index, dtype=torch.bool)
    if sink is not None:
        in_sink[blocks[sink[0] : sink[1]]] = True
    always = ((index[:, None] - index).abs() <= 1) | in_sink | in_sink[:, None]
    margin.masked_fill_(always, math.inf).masked_fill_(~filled, -math.inf)

    # Errors in the scores move their mean, and their deviation, by at most their root mean square.
    error = abs(c) * queries.abs() @ (k_step + _DOT_ERROR * keys.abs()).mT
    return Routes(margin > 0, margin, error + (1 + abs(tau)) * (error.square() @ share.mT).sqrt())


def sol_attention(q, k, v, routes, blocks, *, mask=None, kv_lengths=None, **options):
    present = key_bias(k, mask, kv_lengths) > -math.inf
    (keys, sizes), (values, _) = pool(k, blocks, present), pool(v, blocks, present)
    options |= {"mask": mask, "kv_lengths": kv_lengths}
    proxies = (keys.to(k.dtype), values.to(v.dtype), sizes)
    return routed_attention(q, k, v, routes, blocks, blocks, proxies=proxies, **options)


def _group_max(x, size, dim):
    """The largest of each `size` entries along `dim`. The last group may be short."""
    x = x.movedim(dim, -1)
    x = pad(x, (0, -x.shape[-1] % size), value=-math.inf)
    return x.unflatten(-1, (-1, size)).amax(-1).movedim(-1, dim)


def skip_routes(
    q,
    k,
    factor,
    *,
    tile_rows=64,
    tile_keys=128,
    noise=0.0,
    scale=None,
    causal=False,
    mask=None,
    kv_lengths=None,
):
    """Routes in 64x64 blocks, for tiles whose sides are multiples of 64.

    `noise` bounds the error of a score, relative to that of two long, unrelated vectors.
    """
    scale, lengths = _scale(q, scale), kv_lengths
    chunks = _row_scores(q, k, _rows(q, None), scale, causal, mask, kv_lengths)
    block_best = torch.cat([_group_max(scores, BLOCK, -1) for _, scores in chunks], 2)
    best = _group_max(block_best, tile_keys // BLOCK, -1)
    # With a threshold of at most 1, a skipped tile holds no row's new maximum. So the maximum over
    # the tiles visited is that over all earlier tiles.
    before = pad(best.cummax(-1).values[..., :-1], (1, 0), value=-math.inf)
    rise = torch.where(best == -math.inf, -math.inf, best - before)

    if lengths is None:
        lengths = torch.full((len(k),), k.shape[1], device=k.device)
    log_threshold = (max(factor, 0) / lengths.double().clamp(min=1)).clamp(max=1).log()
    margin = _group_max(rise, tile_rows, 2) - log_threshold[:, None, None, None]

    visible = _group_max(block_best, BLOCK, 2) > -math.inf
    margin = margin.repeat_interleave(tile_rows // BLOCK, 2)[:, :, : visible.shape[2]]
    margin = margin.repeat_interleave(tile_keys // BLOCK, 3)[..., : visible.shape[3]]
    margin = margin.masked_fill(~visible, -math.inf)

    absent = key_bias(k, mask, kv_lengths) == -math.inf
    longest_key = k.double().norm(dim=-1).masked_fill(absent[..., None], 0).max()
    size = abs(scale) * q.double().norm(dim=-1).max() * longest_key / math.sqrt(q.shape[-1])
    return Routes(margin >= 0, margin, (noise * size).expand_as(margin))


SINK, OTHER, PADDING = range(3)


def cluster_parts(q, k, sinks, mask=None, kv_lengths=None):
    """The [B,S] part that each query, and each key, belongs to."""
    keys = torch.full(k.shape[:2], OTHER, device=k.device)
    for start, stop in sinks:
        keys[:, start:stop] = SINK
    keys[key_bias(k, mask, kv_lengths) == -math.inf] = PADDING
    return keys if q.shape[1] == k.shape[1] else keys.new_full(q.shape[:2], OTHER), keys


def sample_queries(q, kv_heads, parts):
    """For each batch entry, the float64 [Hkv,samples,D] queries that moments are taken from."""
    group, samples = q.shape[2] // kv_heads, []
    for own, part in zip(q, parts, strict=True):
        begin = BLOCK * count_blocks((part == SINK).sum().item())
        tokens = part.argsort(stable=True)[begin : (part != PADDING).sum().item()]
        size, count = len(tokens), min(len(tokens), 1024)
        places = [(i * size + (i * 0x9E3779B9 % 2**32 * size >> 32)) // count for i in range(count)]
        members = torch.arange(count, device=q.device) % group
        chosen = own.unflatten(1, (kv_heads, group))[tokens[places], :, members]
        samples.append(chosen.double().nan_to_num(0, 0, 0).transpose(0, 1))
    return samples


def _in_blocks(x, order, counts):
    """[B,H,N,64,D], with zeros past each entry's first `counts` slots; and which are before."""
    x = x.double().transpose(1, 2).take_along_dim(order.long()[..., None], 2)
    x = pad(x, (0, 0, 0, -x.shape[2] % BLOCK))
    held = (torch.arange(x.shape[2], device=x.device) < counts[:, None])[:, None]
    return (y.unflatten(2, (-1, BLOCK)) for y in (x.masked_fill(~held[..., None], 0), held))


def cluster_summaries(q, k, v, key_order, parts, scale):
    """Each block's [B,Hkv,N,D] key and value, in the inputs' type, and its [B,Hkv,N] bias."""
    samples = sample_queries(q, k.shape[2], parts[0])
    mean_query = torch.stack([x.sum(1) / max(x.shape[1], 1) for x in samples])
    present = (parts[1] != PADDING).sum(1)
    (keys, held), (values, _) = (_in_blocks(x, key_order, present) for x in (k, v))
    tilts = scale * torch.einsum("bhnid,bhd->bhni", keys, mean_query)
    shares = tilts.masked_fill(~held, -math.inf).softmax(-1).masked_fill(~held, 0)
    entropy = -shares.xlogy(shares).sum(-1)
    means = ((shares[..., None] * x).sum(3).to(k.dtype).double() for x in (keys, values))
    return *means, entropy.masked_fill(~held[..., 0], -math.inf)


def cluster_worths(q, k, orders, parts, scale):
    """[B,H,Nq,Nk]: what blocks are ranked by, if the features miss nothing. It takes no padding."""
    group, everything = q.shape[2] // k.shape[2], (parts[1] != PADDING).sum(1)
    samples = torch.stack(sample_queries(q, k.shape[2], parts[0]))
    mean = samples.mean(2, keepdim=True)
    metric = (samples - mean).mT @ (samples - mean) / samples.shape[2] + 0.1 * mean.mT @ mean
    keys = next(_in_blocks(k, orders[1], everything))
    keys = keys - keys.mean(3, keepdim=True)
    spread = abs(scale) * (keys @ metric[:, :, None] * keys).sum(-1).mean(-1).sqrt()
    summaries, _, entropy = cluster_summaries(q, k, k, orders[1], parts, scale)
    gains = (entropy + spread / 2 + (spread + 0.1).log()).repeat_interleave(group, 1)
    queries = next(_in_blocks(q, orders[0], everything)).mean(3)
    return scale * queries @ summaries.repeat_interleave(group, 1).mT + gains[:, :, None]


def clustered_attention(
    q, k, v, routes, orders, sinks, *, rows=None, scale=None, mask=None, kv_lengths=None
):
    heads, scale = q.shape[2], _scale(q, scale)
    parts = cluster_parts(q, k, sinks, mask, kv_lengths)
    summaries = (*cluster_summaries(q, k, v, orders[1], parts, scale), orders[1].argsort() // BLOCK)
    keys, values, biases, key_blocks = (
        x.repeat_interleave(heads // k.shape[2], 1) for x in summaries
    )
    own_values = _by_head(v.masked_fill((parts[1] == PADDING)[..., None, None], 0), heads)
    values, query_blocks = torch.cat([own_values, values], 2), orders[0].argsort() // BLOCK
    outs, lses = [], []
    for chunk, scores in _row_scores(q, k, _rows(q, rows), scale, False, mask, kv_lengths):
        exact = routes.take_along_dim(query_blocks[..., chunk, None], 2)
        scores.masked_fill_(~exact.gather(3, key_blocks[:, :, None].expand_as(scores)), -math.inf)
        stand_ins = scale * _by_head(q[:, chunk], heads) @ keys.mT + biases[:, :, None]
        scores = torch.cat([scores, stand_ins.masked_fill(exact, -math.inf)], -1)
        lses.append(scores.logsumexp(-1))
        outs.append((scores.softmax(-1) @ values).masked_fill(lses[-1][..., None] == -math.inf, 0))
    return torch.cat(outs, 2).transpose(1, 2), torch.cat(lses, 2)
