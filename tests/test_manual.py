"""The README's and the manual's snippets, and the examples, at a tiny size."""

import re
import runpy
import subprocess
import sys

import pytest

from sb3_crpn.algorithms.base import PolicyGradient
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [name for name, snippets in SNIPPETS.items() if snippets and name != "ray.md"])
def test_snippets_run(page, monkeypatch):
    """Whatever a page trains must have taken a step. The snippet that starts Ray is run in ray_cases.py."""
    learn, names, updates = PolicyGradient.learn, {}, []

    def briefly(self, total_timesteps, **kwargs):
        before = self._n_updates
        updates.append(learn(self, 1, **kwargs)._n_updates - before)
        return self

    monkeypatch.setattr(PolicyGradient, "learn", briefly)
    monkeypatch.setattr("sb3_crpn.algorithms.pretraining.MAX_UPDATES", 2)
    for snippet in SNIPPETS[page]:
        exec(re.sub(r"(n_trials|n_episodes)=\d+", r"\1=4", snippet), names)
    assert updates == [1] * len(re.findall(r"^(?!SAC).*\.learn\(", "".join(SNIPPETS[page]), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("humanoid --steps 1", "Return over 10 episodes"),
        ("job_shop --steps 2 --seeds 1", "MaskablePPO after"),
        ("custom_solver --steps 1", "solver_products"),
        ("saddle --seeds 1 --updates 2 --episodes 20", "REINFORCE: expected return"),
        ("search_feature_masks --trials 11 --seeds 2", "80 inner epochs"),
        ("search_noisy_labels --trials 2 --epochs 2 --seeds 1", "45% pair noise, Cubic"),
        ("search_knowledge_graph --trials 1 --epochs 1 --dimension 2 --seed 8", "Cubic: validation MRR"),  # few negatives
    ],
)
def test_examples_run(command, expected, monkeypatch, capsys):
    name, *flags = command.split()
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_papers_figure_is_drawn_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["paper_figure_1", "--seeds=1", "--updates=1", "--workers=1", "--output=."])
    finished = [tmp_path / f"{run}_1_0.json" for run in ("CartPole-v1_CRPN", "Humanoid-v4_REINFORCE", "Reacher-v4_ACRPN")]
    for path in finished:
        path.write_text("[0.125]")
    runpy.run_path(str(ROOT / "examples/paper_figure_1.py"), run_name="__main__")
    assert all(path.read_text() == "[0.125]" for path in finished)
    assert len(list(tmp_path.glob("*.json"))) == 8 and (tmp_path / "figure_1.png").exists()


def test_importing_the_package_loads_no_optional_dependency():
    script = "import sys, sb3_crpn; assert not {'optuna', 'rl_zoo3', 'ray'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
