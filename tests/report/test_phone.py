"""Each family's page on a phone, in Chromium."""

import html
import json
import re

import pytest

from pins import FAMILIES, measure
from tracking.fixtures import browse

# Chromium has no window this narrow, and the page runs no script. So it is measured in a frame.
FRAME = """<iframe style="width: 390px; height: 800px; border: 0" srcdoc="{}" onload="
const page = this.contentDocument, table = page.querySelector('table.variants');
page.querySelectorAll('details').forEach(each => each.open = true);
const edge = table.parentElement.getBoundingClientRect().right;
const headings = [...table.querySelectorAll('th[scope=col]')];
const seen = headings.filter(th => th.getBoundingClientRect().right <= edge);
const root = page.documentElement;
document.title = JSON.stringify([root.scrollWidth - root.clientWidth, seen.map(th => th.textContent)]);
"></iframe>"""


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "oneshot"])
def test_nothing_overflows_and_the_table_shows_score_and_speed(family, tmp_path):
    measure(family, tmp_path, forked=True)
    page = (tmp_path / "results/pin/report.html").read_text()
    (tmp_path / "frame.html").write_text(FRAME.format(html.escape(page)))
    shown = browse((tmp_path / "frame.html").as_uri(), tmp_path / "profile").stdout
    overflow, headings = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    assert overflow == 0
    assert {"Mean", "Top-1 %"} & {*headings} and {"Speed-up", "Latency ms"} & {*headings}
    assert all(f'<section id="{name}"' in page for name in ("recommendation", "latency", "time", "classes"))
