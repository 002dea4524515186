"""The Python blocks of each page run, in order."""

import inspect
import re
from pathlib import Path

import jax
import pytest

import rlcontrol as rl

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.examples
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    try:
        for block in blocks(name):
            exec(compile(block, name, "exec"), names)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert {"rl", "continuous"} & set(names)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize(
    "module", [rl, rl.problems, rl.online, rl.plot, rl.continuous, rl.continuous.examples]
)
def test_every_public_name_has_an_example(module):
    items = {name: getattr(module, name) for name in module.__all__}
    bare = [name for name, x in items.items() if not (inspect.ismodule(x) or ">>>" in x.__doc__)]
    assert bare == []


def test_models_and_results_print_briefly():
    shop, year, key = rl.problems.bike_stock(), rl.FiniteHorizon(52), jax.random.key(0)
    best, lq = rl.solve(shop, year), rl.continuous.examples.lq()
    items = [shop, year, rl.Discounted(0.99), rl.TotalReward(), rl.stack([shop, shop]), best, lq]
    items += [lq.problem, rl.simulate(shop, best.policy, year, episodes=4, key=key)]
    items += [rl.online.QLearning(3, 2, year), rl.continuous.Gaussian([0, 1], 2.0)]
    assert [x for x in map(repr, items) if len(x) > 400 or "f32[" in x] == []
    assert repr(rl.Discounted(0.9999)) == "Discounted(0.9999)"
