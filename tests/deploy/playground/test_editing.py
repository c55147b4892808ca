"""Editing, undoing and storing on the playground."""

import re

import pytest
from playwright.sync_api import expect

from tests.deploy.playground.page import (
    at_both_sizes,
    expect_unobscured,
    fetch_event_items,
    fetch_ranking,
    get_button,
    open_user,
    read_percentages,
    wait_until_idle,
)

pytestmark = pytest.mark.deploy


def test_typed_user_is_displayed_and_persisted_in_url(page, demo):
    page.goto(str(demo.base_url))
    expect(page.locator("#ranked-for")).to_have_text("shopper-1")
    page.locator("#user").fill("someone & new")
    page.keyboard.press("Enter")
    expect(page.locator("#summary")).to_contain_text("No history")
    page.locator("#user").fill("shopper-8")
    get_button(page, "Click classic tent").click()
    expect(page.locator("#status")).to_contain_text("for someone & new")
    page.reload()
    expect(page.locator("#ranked-for")).to_have_text("someone & new")


@at_both_sizes
def test_store_is_idempotent_under_double_clicks_and_failures(page, demo, size):
    def drop_response(route):
        route.fetch()
        route.abort()

    open_user(page, demo, user := f"user-{size['width']}")
    last = page.locator(".name").last.inner_text()
    page.locator(".click").last.dblclick(delay=150)
    expect(page.locator("#history .cause")).to_have_text([last])
    page.route("**/v1/events", drop_response, times=1)
    get_button(page, "Store").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.route("**/v1/rank", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    get_button(page, "Store").dblclick(delay=150)
    expect(page.get_by_role("alert")).to_have_text("The service failed, with HTTP 502.")
    expect(page.locator("#status")).to_have_text(f"Stored 1 impression and 1 event for {user}.")
    expect_unobscured(page.get_by_role("alert"), page.locator("#status"))
    get_button(page, "Try again").click()
    expect(page.locator("#history .label")).to_have_text([last])
    stored = demo.get(f"/v1/users/{user}").json()
    assert [len(stored["events"]), len(stored["impressions"])] == [1, 1] and stored["impressions"][0]["clicked"]


def preview_click(page, ad_id):
    get_button(page, f"Click {ad_id}").click()
    expect(page.locator("#status")).to_contain_text(f"Previewed a click on {ad_id}")
    wait_until_idle(page)


@at_both_sizes
def test_summary_distinguishes_two_events_on_one_item(page, demo):
    ranking = fetch_ranking(demo, "shopper-3")
    ranking["history"] = [ranking["history"][0]] * 2
    for score in ranking["scores"]:
        score |= {"effects": [0.02, -0.01], "counts_effect": 0.1}
    page.route("**/v1/rank", lambda route: route.fulfill(json=ranking))
    open_user(page, demo, "shopper-3")
    item_id = ranking["history"][0]["item_id"]
    expect(page.locator("#summary")).to_contain_text(re.compile(f"for it: {item_id} .* against it: another {item_id}"))


@at_both_sizes
def test_store_reports_rows_that_service_stored(page, demo, size):
    open_user(page, demo, "")
    preview_click(page, "classic easel")
    expect(page.locator("#store-note")).to_contain_text(re.compile("A guest has no history.*adds a clicked impression"))
    expect_unobscured(page.locator("#store-note"))
    get_button(page, "Store").click()
    expect(page.locator("#status")).to_contain_text("Stored 1 impression and 1 event for guests, who have no history.")

    open_user(page, demo, user := f"deleted-{size['width']}")
    preview_click(page, "classic easel")
    demo.delete(f"/v1/users/{user}").raise_for_status()
    get_button(page, "Store").click()
    expect(page.locator("#status")).to_contain_text(f"Stored 0 of 1 impression and 0 of 1 event for {user}. Rows dated")
    assert fetch_event_items(demo, user) == []


@at_both_sizes
def test_undo_after_partial_store_reports_stored_rows(page, demo, size):
    open_user(page, demo, user := f"partial-{size['width']}")
    preview_click(page, "classic easel")
    page.route("**/v1/events", lambda route: route.abort(), times=1)
    get_button(page, "Store").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    get_button(page, "Undo").click()
    expect(page.locator("#status")).to_contain_text("but its impression was stored and its event may have been stored.")
    assert len(demo.get(f"/v1/users/{user}").json()["impressions"]) == 1


@at_both_sizes
def test_rapid_undo_presses_are_all_applied(page, demo):
    open_user(page, demo, "no history")
    for ad_id in ("classic tent", "classic easel", "classic helmet", "classic trowel"):
        preview_click(page, ad_id)
    get_button(page, "Undo").click(click_count=3)
    expect(page.locator("#history .cause")).to_have_text(["classic tent"])


@at_both_sizes
def test_selection_is_cleared_when_ad_leaves_top_50(page, demo):
    def drop_selected_ad(route):
        ranking = route.fetch().json()
        route.fulfill(json=ranking | {"scores": [s for s in ranking["scores"] if s["ad_id"] != "classic tent"]})

    open_user(page, demo, "shopper-9")
    page.route("**/v1/rank", drop_selected_ad, times=1)
    get_button(page, "Click classic tent").click()
    expect(page.locator("#status")).to_contain_text("classic tent is no longer among the best 50.")
    expect(page.locator(".selected")).to_have_count(0)
    expect(get_button(page, "With 10 clicks")).to_be_hidden()
    page.locator(".select").first.click()
    expect(page.locator("#explained")).to_have_text(page.locator(".name").first.inner_text())


@at_both_sizes
def test_appending_an_ad_keeps_sample_ads(page, demo):
    open_user(page, demo, "shopper-10")
    sample_ads = page.locator(".name").all_inner_texts()
    page.locator("#ads").press("End")
    page.keyboard.type(", deluxe canvas")
    get_button(page, "Rank").click()
    expect(page.locator(".name")).to_have_count(17)
    assert set(page.locator(".name").all_inner_texts()) == {*sample_ads, "deluxe canvas"}


@at_both_sizes
def test_long_history_shows_scroll_hint(page, demo):
    rows = [{"user_id": "long history", "item_id": "basic tent", "timestamp": 1000 * n} for n in range(40)]
    demo.post("/v1/events", json={"events": rows}).raise_for_status()
    open_user(page, demo, "long history")
    expect(hint := page.locator("#scroll-hint")).to_have_text(re.compile(r"Scroll for \d\d older events"))
    hint.scroll_into_view_if_needed()
    expect_unobscured(hint)
    page.locator("#history li").last.scroll_into_view_if_needed()
    expect(hint).to_be_empty()


@at_both_sizes
def test_behaviour_model_offers_and_stores_only_events(page, behaviour_service, size):
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{behaviour_service.url}#user={(user := size['width'])}&ads=basic tent,basic easel")
    preview_click(page, "basic tent")
    expect(page.locator("#guests")).to_be_hidden()
    expect(page.locator("#store-note")).to_have_text("Store saves each click as an event.")
    get_button(page, "Store").click()
    expect(page.locator("#status")).to_contain_text(f"Stored 1 event for {user}. Position")
    stored = behaviour_service.http.get(f"/v1/users/{user}").json()
    assert len(stored["events"]) == 1 and not stored.get("impressions")


@at_both_sizes
def test_unresponsive_service_shows_progress_then_timeout_error(page, demo):
    page.clock.install()
    page.route("**/v1/rank", lambda route: None, times=1)
    with page.expect_request("**/v1/rank"):
        page.goto(str(demo.base_url))
    expect_unobscured(page.get_by_text("Waiting for the service"))
    page.clock.fast_forward(10_000)
    expect(page.get_by_role("alert")).to_have_text("The service did not respond within 10 seconds.")
    get_button(page, "Try again").click()
    expect(page.locator(".name")).to_have_count(16)
    expect_unobscured(page.locator("#ranked-for"), page.locator(".select").first)


def test_small_scores_and_effects_keep_significant_digits(page, demo):
    ranking = fetch_ranking(demo, "shopper-3") | {"calibrated": False}
    for n, score in enumerate(ranking["scores"]):
        score |= {"ctr": (40 - n) * 1e-6, "counts_effect": -2e-6, "effects": [3e-6] * len(ranking["history"])}
    page.route("**/v1/rank", lambda route: route.fulfill(json=ranking))
    open_user(page, demo, "shopper-3")
    assert read_percentages(page, ".value") == pytest.approx(
        [score["ctr"] / 100 for score in ranking["scores"]], rel=1e-3
    )
    assert page.locator(".effect").all_inner_texts()[:2] == ["−0.0000020", "+0.0000030"]
