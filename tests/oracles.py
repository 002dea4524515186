"""Answers worked out without rlcontrol, in extended precision."""

import numpy as np

WIDE = np.longdouble


def exact_parts(transitions, rewards, terminal=None):
    """Rows divided by their sums, and mean rewards, with terminal states made absorbing."""
    p, r = np.array(transitions, WIDE), np.array(rewards, WIDE)
    p /= p.sum(-1, keepdims=True)
    r = (p * r).sum(-1) if r.ndim == 3 else r
    if terminal is not None:
        p[terminal], r[terminal] = np.eye(len(p))[terminal][:, None], 0
    return p, r


def best_of(q, temperature=None, terminal=None):
    best = q.max(1)
    if temperature is None:
        return best
    bonus = temperature * np.log(np.exp((q - best[:, None]) / temperature).sum(1))
    return best + (bonus if terminal is None else bonus * ~terminal)


def backward_induction(p, r, horizon, discount=1.0, final=None, policy=None, **soft):
    values = [np.zeros(len(p), WIDE) if final is None else np.array(final, WIDE)]
    for t in reversed(range(horizon)):
        q = r + WIDE(discount) * (p @ values[-1])
        values.append(best_of(q, **soft) if policy is None else (policy[t] * q).sum(1))
    return np.array(values[::-1])


def chain_values(p, r, discount):
    """Solve v = r + γ P v by elimination without subtraction, which loses no digits."""
    off, leak, r = WIDE(discount) * p, np.full(len(p), 1 - WIDE(discount)), r.copy()
    pivots = np.zeros(len(p), WIDE)
    for k in range(len(p)):
        pivots[k] = leak[k] + off[k, k + 1 :].sum()
        share = off[k + 1 :, k] / pivots[k]
        off[k + 1 :, k + 1 :] += share[:, None] * off[k, k + 1 :]
        leak[k + 1 :] += share * leak[k]
        r[k + 1 :] += share * r[k]
    for k in reversed(range(len(p))):
        r[k] = (r[k] + off[k, k + 1 :] @ r[k + 1 :]) / pivots[k]
    return r


def policy_values(p, r, discount, weights):
    weights = np.array(weights, WIDE)
    weights /= weights.sum(1, keepdims=True)
    rewards = (weights * np.where(weights > 0, r, 0)).sum(1)
    return chain_values((weights[..., None] * p).sum(1), rewards, discount)


def optimal_values(p, r, discount, temperature=None, terminal=None):
    """Policy iteration, soft if a temperature is given."""
    values = None
    q = r
    for _ in range(200):
        weights, paid = np.eye(r.shape[1])[q.argmax(1)], r
        if temperature is not None:
            logs = (q - best_of(q, temperature)[:, None]) / temperature
            live = 1 if terminal is None else ~terminal[:, None]
            weights, paid = np.exp(logs), r - temperature * logs * live
        last, values = values, policy_values(p, paid, discount, weights)
        if last is not None and np.abs(values - last).max() <= 1e-17 * np.abs(values).max():
            break
        q = r + WIDE(discount) * (p * (values - values[:, None])[:, None]).sum(-1)
    return values


KINDS = (
    "dense",
    "sparse",
    "sticky",
    "clusters",
    "cycle",
    "episodic",
    "absorbing",
    "gamble",
    "penalty",
)


def awkward_model(kind, rng, states=12, actions=3, dtype=np.float64):
    """(transitions, rewards per outcome, terminal) of a kind on which solvers go wrong."""
    shape, eye = (states, actions, states), np.eye(states)[:, None]
    p = rng.random(shape) ** 3
    r = np.broadcast_to(rng.normal(size=(states, actions, 1)), shape) + rng.choice([0, 0, 100])
    terminal = np.zeros(states, bool)
    if kind == "sparse":
        p *= p >= np.sort(p)[..., [-2]]
    elif kind == "sticky":
        p = eye + p * 10.0 ** rng.integers(-7, -2)
    elif kind == "clusters":
        side = np.arange(states) % 2
        p *= np.where(side[:, None, None] == side, 1, 10.0 ** rng.integers(-8, -3))
    elif kind == "cycle":
        p = np.stack([np.roll(eye[:, 0], a + 1, 1) for a in range(actions)], 1)
    elif kind == "episodic":
        terminal[0] = True
    elif kind == "absorbing":
        p[:2] = eye[:2]
    elif kind == "gamble":
        r = r + 100 * rng.normal(size=shape)
    elif kind == "penalty":
        r = r - 1e9 * (np.arange(actions) == 1)[:, None] * (actions > 1)
    p /= p.sum(-1, keepdims=True)
    return p.astype(dtype), (r * 10.0 ** rng.integers(-6, 6)).astype(dtype), terminal


def random_arrays(seed, states=5, actions=3, batch=()):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(states), (*batch, states, actions)), rng.normal(
        size=(*batch, states, actions)
    )


def central_difference(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def limit_and_bias(p, r):
    """A chain's long-run matrix, by squaring the lazy chain, and its bias."""
    limit = (np.eye(len(p)) + p) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    return limit, np.linalg.solve(np.eye(len(p)) - p + limit, r - limit @ r)


def gain_and_total(p, r, policy):
    rows = np.arange(len(p))
    limit, bias = limit_and_bias(p[rows, policy], r[rows, policy])
    gain = limit @ r[rows, policy]
    return gain, np.where(np.abs(gain) < 1e-9, bias, np.copysign(np.inf, gain)), bias


def reducible_model(rng, states=5, actions=3):
    """Few outcomes and whole rewards, so that cycles, traps and ties are common."""
    p = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        first, second = rng.integers(states, size=2)
        share = rng.choice([1, 1, 0.5, 0.25])
        p[pair][first] += share
        p[pair][second] += 1 - share
    for state in np.flatnonzero(rng.random(states) < 0.2):
        p[state] = np.arange(states) == state
    return p, rng.choice([0, 0, 0, -1, -1, -2, -3, 1, 2], (states, actions)).astype(float)
