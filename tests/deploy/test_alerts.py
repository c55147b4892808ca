"""The alert rules, under promtool."""

import shutil

import pytest
import yaml

from tests.deploy.tools import REPO, run_tool

pytestmark = pytest.mark.deploy

RULES = yaml.safe_load((REPO / "monitoring/alerts.yaml").read_text())["spec"]
ALERTS = [rule["alert"] for group in RULES["groups"] for rule in group["rules"]]
TESTS = REPO / "monitoring/alerts.test.yaml"


def test_each_alert_fires_only_after_its_condition_holds(tmp_path):
    assert [alert for alert in ALERTS if f'alertname="{alert}"' not in TESTS.read_text()] == []
    (tmp_path / "alerts.yaml").write_text(yaml.safe_dump(RULES))
    run_tool("promtool", "test", "rules", shutil.copy(TESTS, tmp_path))


def test_each_alert_is_documented():
    page = (REPO / "docs/monitoring.md").read_text()
    assert [alert for alert in ALERTS if f"`{alert}`" not in page] == []
