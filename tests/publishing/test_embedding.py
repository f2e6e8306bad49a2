"""Real Sphinx and MkDocs builds, watched in a real browser."""

import shutil

import pytest
from selenium.webdriver.support.wait import WebDriverWait

from tests.publishing.conftest import MODEL

CHAPTER = "skeleton"


class Player:
    """A page's video, with its captions and chapters loaded."""

    def __init__(self, browser, address):
        self.browser = browser
        browser.get(address)
        self.until("v.readyState >= 1")
        self.read("[...v.textTracks].forEach(track => track.mode = 'hidden')")
        self.until("v.textTracks[0].cues?.length && v.textTracks[1].cues?.length")
        self.links = browser.find_elements("css selector", "figure nav a")

    def read(self, expression):
        return self.browser.execute_script(f"const v = document.querySelector('figure video'); return {expression}")

    def until(self, condition):
        return WebDriverWait(self.browser, 30, poll_frequency=0.1).until(lambda _: self.read(condition))

    def active_cues(self):
        return self.read("[...v.textTracks].map(track => [...track.activeCues].map(cue => cue.startTime))")


def watch(browser, address, chapter):
    """Checks the page's player as a reader would use it."""
    player = Player(browser, address)
    read, link = player.read, player.links[chapter]
    assert read("v.controls && v.paused && !v.autoplay")
    assert browser.execute_async_script(
        "const image = new Image(); image.onload = image.onerror = () => arguments[1](image.width);"
        "image.src = arguments[0]",
        read("v.poster"),
    )
    start = float(link.get_attribute("data-time"))
    link.click()
    assert player.until(f"!v.paused && v.currentTime > {start + 0.2} && v.currentTime") < start + 10
    (title,) = read("[...v.textTracks[1].activeCues].map(cue => cue.text)")
    assert title in link.text
    assert MODEL in browser.find_element("css selector", "figcaption").text
    assert not read("window.hacked || document.querySelector('figure b, figure i, figure script')")
    fetched = read("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert not [name for name in fetched if name.startswith("http") and "//127.0.0.1:" not in name]
    return read("[...v.textTracks[0].cues].map(cue => cue.getCueAsHTML().textContent).join(' ')")


def test_the_html_snippet_plays_seeks_and_keeps_text_as_text(browser, serve, video, tmp_path):
    shutil.copytree(video.path.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "index.html").write_text('<meta charset="utf-8">' + (tmp_path / "offload.html").read_text())
    captions = watch(browser, serve(tmp_path), chapter=4)
    assert MODEL in captions
    assert "<i>-->&" in captions


def test_a_chapter_link_leaves_the_caption_before_it_behind(browser, serve, video, tmp_path):
    shutil.copytree(video.path.parent, tmp_path, dirs_exist_ok=True)
    player = Player(browser, serve(tmp_path) + "/offload.html")
    player.read("v.play = async () => {}")  # Held still, to see the very instant that a link lands on.
    assert len(player.links) > 1
    for link in player.links[1:]:
        start = float(link.get_attribute("data-time"))
        link.click()
        player.until(f"!v.seeking && v.currentTime > {start - 1} && v.textTracks[1].activeCues.length")
        assert player.active_cues() == [[pytest.approx(start)]] * 2


def test_a_notebook_gets_a_player_that_needs_no_files(browser, serve, video, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    shown, _ = DisplayFormatter().format(video)
    (tmp_path / "index.html").write_text('<meta charset="utf-8">' + shown["text/html"])
    assert "offloading" in watch(browser, serve(tmp_path), chapter=5)


@pytest.fixture
def project(tmp_path, hostile_trace):
    (tmp_path / "docs/guide/deep").mkdir(parents=True)
    shutil.copy(hostile_trace, tmp_path / "docs")
    return tmp_path


def sphinx(python, project, builder="html", target="../../my run.jsonl"):
    docs = project / "docs"
    (docs / "conf.py").write_text('extensions = ["tracereel.sphinx"]\ntracereel_quality = "preview"\n')
    directive = ".. tracereel:: {}\n   :chapter: " + CHAPTER + "\n"
    (docs / "index.rst").write_text(
        "Top\n===\n\n.. toctree::\n\n   guide/deep/page\n\n" + directive.format("/my run.jsonl")
    )
    (docs / "guide/deep/page.rst").write_text("Deep\n====\n\n" + directive.format(target))
    return python("-m", "sphinx", "-W", "-b", builder, "-d", project / "trees", docs, project / "site")


def mkdocs(python, project, options=f"chapter={CHAPTER}"):
    (project / "mkdocs.yml").write_text(
        "site_name: Test\ntheme: {name: mkdocs, highlightjs: false}\nplugins:\n  - tracereel: {quality: preview}\n"
    )
    (project / "docs/index.md").write_text('# Top\n\n```\n[Only an example](none.jsonl "tracereel")\n```\n')
    (project / "docs/guide/deep/page.md").write_text(f'# Deep\n\n[Watch](<../../my run.jsonl> "tracereel {options}")\n')
    return python("-m", "mkdocs", "build", "--strict", "-f", project / "mkdocs.yml")


@pytest.mark.slow
def test_sphinx_embeds_from_a_nested_page_and_renders_once(python, project, browser, serve):
    result = sphinx(python, project)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("rendering my run.jsonl") == 1
    watch(browser, serve(project) + "/site/guide/deep/page.html", chapter=0)
    shutil.rmtree(project / "site")
    assert "rendering" not in sphinx(python, project, "dirhtml").stdout
    watch(browser, serve(project) + "/site/guide/deep/page/", chapter=0)
    assert sphinx(python, project, "text").returncode == 0
    assert "skeleton" in (project / "site/index.txt").read_text()
    assert "Cannot read the trace" in sphinx(python, project, target="gone.jsonl").stderr


@pytest.mark.slow
def test_mkdocs_embeds_from_a_nested_page_and_renders_once(python, project, browser, serve):
    result = mkdocs(python, project)
    assert result.returncode == 0, result.stderr
    assert "rendering my run.jsonl" in result.stderr
    assert "rendering" not in mkdocs(python, project).stderr
    assert "<video" not in (project / "site/index.html").read_text()
    assert "<p><figure" not in (project / "site/guide/deep/page/index.html").read_text()
    watch(browser, serve(project) + "/site/guide/deep/page/", chapter=0)
    refused = mkdocs(python, project, "colour=red")
    assert refused.returncode != 0
    assert "guide/deep/page.md: Unknown option 'colour'" in refused.stderr
