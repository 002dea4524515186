"""What a JAX user would write without rlcontrol."""

import jax
import jax.numpy as jnp
from jax import Array


def _backup(transitions: Array, rewards: Array, values: Array) -> Array:
    # Full precision is the default on a CPU, where asking for it would be slower.
    precision = None if jax.default_backend() == "cpu" else "highest"
    return rewards + jnp.einsum("san,n->sa", transitions, values, precision=precision)


def backward_induction(transitions: Array, rewards: Array, horizon: int) -> tuple[Array, Array]:
    def step(values: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        q = _backup(transitions, rewards, values)
        return q.max(1), (q.max(1), q.argmax(1))

    return jax.lax.scan(step, jnp.zeros_like(rewards[:, 0]), length=horizon, reverse=True)[1]


def value_iteration(transitions: Array, rewards: Array, discount: float, tol: float) -> Array:
    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values = _backup(transitions, rewards, discount * carry[0]).max(1)
        return values, jnp.abs(values - carry[0]).max()

    begin = (jnp.zeros_like(rewards[:, 0]), jnp.array(jnp.inf, rewards.dtype))
    return jax.lax.while_loop(lambda c: c[1] * discount > tol * (1 - discount), step, begin)[0]


def td_lambda(
    transitions: Array,
    rewards: Array,
    policy: Array,
    key: Array,
    decay: float,
    episodes: int,
    updates: int,
) -> Array:
    horizon, size = policy.shape
    logits, times = jnp.log(transitions), jnp.arange(horizon)[:, None]

    def move(states: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
        actions = inputs[0][states]
        moved = jax.random.categorical(inputs[1], logits[states, actions])
        return moved, (states, rewards[states, actions], moved)

    def update(values: Array, k: Array) -> tuple[Array, None]:
        start_key, move_key = jax.random.split(jax.random.fold_in(key, k))
        first = jax.random.randint(start_key, (episodes,), 0, size)
        states, paid, moved = jax.lax.scan(
            move, first, (policy, jax.random.split(move_key, horizon))
        )[1]
        errors = paid + values[times + 1, moved] - values[times, states]
        sums = jax.lax.scan(lambda a, e: (e + decay * a,) * 2, 0 * errors[0], errors, reverse=True)[
            1
        ]
        total = jnp.zeros_like(values).at[times, states].add(sums)
        count = jnp.zeros_like(values).at[times, states].add(1)
        ahead = (1 - decay) * horizon
        return values + (ahead + 1) / (ahead + k + 1) * total / jnp.maximum(count, 1), None

    return jax.lax.scan(update, jnp.zeros((horizon + 1, size), rewards.dtype), jnp.arange(updates))[
        0
    ]


def q_learning(
    transitions: Array,
    rewards: Array,
    key: Array,
    discount: float,
    episodes: int,
    updates: int,
    length: int,
) -> Array:
    (size, count), logits, ahead = rewards.shape, jnp.log(transitions), 2 / (1 - discount)

    def update(q: Array, k: Array) -> tuple[Array, None]:
        def move(states: Array, key: Array) -> tuple[Array, tuple[Array, ...]]:
            act_key, move_key = jax.random.split(key)
            chances = 0.2 / count + 0.8 * jax.nn.one_hot(q[states].argmax(1), count)
            actions = jax.random.categorical(act_key, jnp.log(chances))
            moved = jax.random.categorical(move_key, logits[states, actions])
            return moved, (states, actions, moved)

        start_key, move_key = jax.random.split(jax.random.fold_in(key, k))
        first = jax.random.randint(start_key, (episodes,), 0, size)
        states, actions, moved = jax.lax.scan(move, first, jax.random.split(move_key, length))[1]
        errors = rewards[states, actions] + discount * q.max(1)[moved] - q[states, actions]
        total, seen = (jnp.zeros_like(q).at[states, actions].add(x) for x in (errors, 1))
        return q + (ahead + 1) / (ahead + k + 1) * total / jnp.maximum(seen, 1), None

    return jax.lax.scan(update, jnp.zeros_like(rewards), jnp.arange(updates))[0]
