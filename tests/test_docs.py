"""The manual's examples run, its links lead somewhere, and its flagfiles hold real settings."""

import re
import shlex
from pathlib import Path

import pytest

from experiments import settings_page
from sae_jax.cli import flags, main
from sae_jax.engine import grid
from sae_jax.settings.components import plug_in
from sae_jax.studies import study_named
from sae_jax.studies.runs import trials_of

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# Blocks marked `console` need real data or a long time, and are not run.
BLOCKS = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCKS.search(p.read_text())], ids=lambda p: p.name
)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    namespace = {"__name__": "notebook"}
    for language, code in BLOCKS.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert (program, main.execute(arguments)) == ("sae-jax", 0), line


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
    assert trials_of(study, given, values.preset, values.only, scan)
