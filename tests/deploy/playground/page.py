"""Actions on the playground's page, and on the service behind it."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from dien_cli.demo.shop import PRODUCTS

ADMIN, RANKER = "admin-key-for-the-tests", "rank-key-for-the-tests"
MARKUP = ["<script>", "<img src=x onerror=alert(1)>"]
DESKTOP, PHONE = {"width": 1200, "height": 940}, {"width": 375, "height": 667}
CATEGORIES = {name: category for category, names in PRODUCTS.items() for name in names}

at_both_sizes = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])


def fetch_ranking(demo, user, **fields):
    body = {"user_id": user, "candidates": demo.get("/playground.json").json()["ads"], "timeout_ms": 20_000}
    return demo.post("/v1/rank", json=body | {"effects": True} | fields).raise_for_status().json()


def get_ad_ids(ranking):
    return [score["ad_id"] for score in ranking["scores"]]


def fetch_event_items(http, user):
    return [event["item_id"] for event in http.get(f"/v1/users/{user}").json()["events"]]


def get_category(item_id):
    return CATEGORIES[item_id.partition(" ")[2]]


def read_percentages(page, selector):
    return [float(text.replace("−", "-").rstrip("%")) / 100 for text in page.locator(selector).all_inner_texts()]


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def wait_until_idle(page):
    expect(page.locator("#waiting")).to_be_hidden()


def open_user(page, demo, user):
    page.goto(f"{demo.base_url}#{urlencode({'user': user})}")
    expect(page.locator("#ranked-for")).to_have_text(user or "a guest")
    wait_until_idle(page)


def submit_query(page, user, ads="", key=ADMIN):
    page.get_by_label("Admin key").fill(key)
    page.locator("#user").fill(user)
    page.locator("#ads").fill(ads)
    get_button(page, "Rank").click()
    wait_until_idle(page)


def expect_unobscured(*locators):
    """Assert that each element is in the viewport and not covered by another."""
    is_topmost = """(it) => {
        const { x, y, width, height } = it.getBoundingClientRect();
        return it.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    for locator in locators:
        expect(locator).to_be_in_viewport(ratio=0.9)
        assert locator.evaluate(is_topmost), locator
