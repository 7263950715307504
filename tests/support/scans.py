"""A scan's formula, token by token, to hold each implementation to."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from gpuplan.launcher.engine.recurrent.segments import StateSegments
from gpuplan.planner.model.hf.recurrent_ops import Scan


def assert_scan_follows_its_formula(run_scan, rng, device, has_one_decay=False, rounding=1):
    """`rounding` is the implementation's, over float32's."""
    key_heads, group = rng.choice([(1, 1), (2, 1), (1, 3), (2, 2)])
    heads, key_dim, value_dim = key_heads * group, rng.choice([4, 24, 128]), rng.choice([6, 64, 80])
    counts = [rng.choice([1, 1, 2, 70]) for _ in range(3)]
    tokens = sum(counts)
    query, key = F.normalize(torch.randn(2, tokens, key_heads, key_dim), dim=-1)
    inputs = {
        "query": query,
        "key": key,
        "value": torch.randn(tokens, heads, value_dim),
        "log_decay": -torch.rand(tokens, heads, 1 if has_one_decay else rng.choice([1, 1, key_dim]))
        * rng.choice([0.1, 30]),
        "beta": rng.choice([None, torch.rand(tokens, heads)]),
    }
    # One in place, one from a snapshot, and one from the same snapshot into a row that is thrown away.
    rows = torch.tensor([[0, counts[0], 2, 2], [counts[0], counts[1], 4, 3], [tokens - counts[2], counts[2], 4, 1]])
    states = torch.randn(5, heads, key_dim, value_dim)

    expected, expected_states = torch.empty(tokens, heads, value_dim), states.clone()
    for first, count, source, target in rows.tolist():
        state = states[source]
        for token in range(first, first + count):
            queries, keys = (inputs[name][token].repeat_interleave(group, 0) for name in ("query", "key"))
            state = state * inputs["log_decay"][token, :, :, None].exp()
            values = inputs["value"][token]
            if inputs["beta"] is not None:
                values = inputs["beta"][token, :, None] * (values - torch.einsum("hk,hkv->hv", keys, state))
            state = state + torch.einsum("hk,hv->hkv", keys, values)
            expected[token] = torch.einsum("hk,hkv->hv", queries, state)
        expected_states[target] = state

    op = Scan(**{name: tensor if tensor is None else tensor.to(device) for name, tensor in inputs.items()})
    if rng.random() < 0.5:
        op = replace(op, query=op.query * 5, key=op.key * 3, normalizes=True, query_scale=0.5)
        expected /= 2
    states = states.to(device)
    output = run_scan(op, states, StateSegments(rows.to(device), tokens, rows.numpy()))
    torch.testing.assert_close(
        (output.cpu(), states.cpu()), (expected, expected_states), atol=2e-4 * rounding, rtol=1e-3 * rounding
    )
