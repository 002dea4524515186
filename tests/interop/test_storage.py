import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import rlcontrol as rl
from rlcontrol.core import archives
from tests import oracles

KEY, YEAR = jax.random.key(0), rl.FiniteHorizon(3)
DATA = Path(__file__).parents[1] / "data"


def dense():
    names = {"state_labels": ["=1+1", "ü", "007", 7, "a\0"], "action_labels": "abc"}
    return rl.MDP(
        *oracles.random_arrays(0), allowed=np.eye(5, 3) == 0, terminal=np.arange(5) == 4, **names
    )


def learn(**options):
    return rl.td_lambda(
        dense(), [1, 0, 0, 0, 0], YEAR, trace_decay=0.5, episodes=4, key=KEY, **options
    )


ITEMS = {
    "dense": dense,
    "sparse": rl.problems.river_swim,
    "post_decision": lambda: rl.problems.bike_stock(4),
    "batch": lambda: rl.stack([dense(), dense()]),
    "solution": lambda: rl.solve(dense(), rl.AverageReward()),
    "episodes": lambda: rl.simulate(dense(), [1, 0, 0, 0, 0], YEAR, episodes=2, key=KEY),
    "logged": lambda: rl.from_log(DATA / "log.csv"),
    "law": lambda: rl.return_distribution(rl.problems.forest(), [0, 1, 0], YEAR),
    "risk": lambda: rl.solve_cvar(rl.problems.forest(), YEAR, level=0.5),
}


def season():
    return rl.TimeVarying(lambda t, _: rl.problems.bike_stock(4, price=20.0 + t), 3)


@pytest.mark.parametrize("name", ITEMS)
def test_what_is_loaded_is_what_was_saved(name, tmp_path, x64):
    item = ITEMS[name]()
    rl.save(tmp_path / "item", item)
    assert eqx.tree_equal(rl.load(tmp_path / "item"), item)


@pytest.mark.parametrize("name", ITEMS)
def test_files_of_format_1_open(name):
    loaded = rl.load(DATA / "format_1" / f"{name}.npz")
    item = ITEMS[name]()
    assert jax.tree.structure(loaded) == jax.tree.structure(item)
    for found, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(item), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_time_varying_model_of_format_1_opens():
    loaded = rl.load(DATA / "format_1" / "time_varying.npz")
    np.testing.assert_allclose(
        rl.solve(loaded, YEAR).values, rl.solve(season(), YEAR).values, atol=1e-4
    )


def test_runs_of_format_1_carry_on(tmp_path):
    expected = learn(updates=5).values
    resumed = learn(updates=2, resume=rl.load(DATA / "format_1" / "fit.npz"))
    np.testing.assert_allclose(resumed.values, expected, atol=1e-5)
    path = shutil.copy(DATA / "format_1" / "checkpoint.npz", tmp_path)
    with pytest.raises(ValueError, match="3 updates in"):
        learn(updates=2, checkpoint=path)
    np.testing.assert_allclose(learn(updates=5, checkpoint=path).values, expected, atol=1e-5)


@pytest.mark.parametrize("build", [rl.problems.energy_storage, season])
def test_models_made_of_functions_are_saved_as_numbers(build, tmp_path):
    rl.save(tmp_path / "model.npz", build())
    np.testing.assert_allclose(
        rl.solve(rl.load(tmp_path / "model.npz"), YEAR).values,
        rl.solve(build(), YEAR).values,
        atol=1e-4,
    )


def test_a_loaded_fit_resumes(tmp_path):
    rl.save(tmp_path / "fit.npz", learn(updates=3))
    np.testing.assert_array_equal(
        learn(updates=2, resume=rl.load(tmp_path / "fit.npz")).values, learn(updates=5).values
    )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    rl.save(tmp_path / "model.npz", dense())

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        rl.save(tmp_path / "model.npz", rl.problems.forest())
    assert rl.load(tmp_path / "model.npz").num_states == 5 and len(list(tmp_path.iterdir())) == 1


def test_files_that_cannot_be_read_whole_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    with jax.enable_x64(True):
        rl.save(path, dense())
    with pytest.raises(ValueError, match="float64"):
        rl.load(path)
    assert rl.load(path, dtype="float32").dtype == np.float32
    with monkeypatch.context() as patch:
        patch.setattr(archives, "VERSION", 0)
        with pytest.raises(ValueError, match=r"version 1.*Upgrade"):
            rl.load(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        rl.load(path)
    np.savez(path, header=np.array([{}], object))
    with pytest.raises(ValueError, match="not written by"):
        rl.load(path)
    with pytest.raises(ValueError, match="checkpoint="):
        rl.save(path, rl.continuous.NeuralSolution(0.0))
