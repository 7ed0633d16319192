"""The range and the steps of the chart on the Costs page."""

import html
import json
import re

import pytest

from tests.hub.rig import HOUR_S, READ_TOKEN, hour, report, running_hub, step
from tests.web.visitor import bearer, of_hub, visiting


async def test_a_young_hubs_few_hours_fill_the_chart_of_a_week(tmp_path):
    async with running_hub(tmp_path) as hub, visiting(of_hub(hub)) as client:
        first_s = hour(3)
        steps = [step(first_s + HOUR_S * n, 10 + n, team="vision") for n in range(3)]
        await hub.report(report(cost_steps=steps))
        page = await client.get("/costs", params={"since": "7d"}, headers=bearer(READ_TOKEN))
    chart = json.loads(html.unescape(re.search('data-chart="(.*?)"', page.text)[1]))
    assert chart["step_s"] == HOUR_S
    assert len(chart["x"]) <= 10
    [vision] = chart["series"]
    assert [each for each in vision["y"] if each] == pytest.approx([10, 11, 12])
