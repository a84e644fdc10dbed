"""The manual's examples run, its links lead somewhere, and its flagfiles hold real settings."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from experiments import settings_page
from sae_jax.cli import flags, main
from sae_jax.engine import grid
from sae_jax.settings.components import plug_in
from sae_jax.studies import study_named
from sae_jax.studies.runs import expand_trials

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
# Blocks marked `console` need real data or a long time, and are not run.
BLOCKS = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
# The flags that make a long tutorial's commands quick. They come last, so they win.
SHORTENED = {
    "language_model.md": {
        "learn": "--tokens=4000 --hidden=128 --iterations=20 --judged_tokens=256"
    },
    "source_studies.md": {
        "features": "--data=digits --train_size=500 --patch_size=4 --stride=2 --iterations=5",
        "classify": "--data=digits --labelled=100 --layers=16 --epochs=2 --pretrain_epochs=1",
        "correlate": "--data=digits --layers=16 --components=4 --batch_size=100 --epochs=2",
        "map": "--data=digits --labelled=200 --layers=8 --epochs=2 --pretrain_epochs=1",
    },
}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page's code in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")

    def follow(page):
        namespace, shortened = {"__name__": "notebook"}, SHORTENED.get(page.name, {})
        for language, code in BLOCKS.findall(page.read_text()):
            if language == "python":
                exec(code, namespace)
                continue
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "sae-jax":
                    arguments += shortened.get(arguments[0], "").split()
                    assert main.execute(arguments) == 0, line
                else:
                    subprocess.run(line, shell=True, check=True)

    return follow


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCKS.search(p.read_text())], ids=lambda p: p.name
)
@pytest.mark.slow
def test_examples_run(page, follow):
    follow(page)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
@pytest.mark.slow
def test_tutorials_give_the_files_and_the_lines_that_they_show(page, follow, capsys):
    follow(page)
    text, printed = page.read_text(), capsys.readouterr().out
    files = re.findall(r"`(runs/[\w./-]+)`", text)
    assert files
    assert [file for file in files if not Path(file).exists()] == []
    if page.name not in SHORTENED:
        shown = "".join(re.findall(r"^```text\n(.*?)^```", text, re.M | re.S)).splitlines()
        assert [line for line in shown if line not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", settings_page.FILES, ids=lambda path: path.name)
def test_what_is_generated_from_the_settings_is_current(path):
    assert path.read_text() == settings_page.FILES[path]() + "\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*/*.flags")), ids=lambda p: p.stem)
def test_flagfiles_give_trials(path):
    study = study_named(path.parent.name)
    plug_in(ROOT / file for file in re.findall("--plugin=(.*)", path.read_text()))
    values = flags.define({**flags.run_groups(study), **flags.setting_groups(study)})
    assert flags.parse(values, [f"--flagfile={path}"]) == []
    given, scan = flags.given_settings(study, values), grid.split_scans(values.scan)
    assert expand_trials(study, given, values.preset, values.only, scan)
