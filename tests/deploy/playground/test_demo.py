"""What the demo shows. DIEN_SCREENSHOT=docs/playground.png also writes the README's picture."""

import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from dien_cli.demo.shop import compute_true_ctr
from tests.deploy.playground.page import (
    at_both_sizes,
    expect_unobscured,
    fetch_event_items,
    fetch_ranking,
    get_ad_ids,
    get_button,
    get_category,
    open_user,
    read_percentages,
)

pytestmark = pytest.mark.deploy


@at_both_sizes
def test_click_moves_top_ad_in_direction_of_true_ctr(page, demo):
    agreements = []
    for user in demo.get("/playground.json").json()["users"]:
        open_user(page, demo, user)
        category = get_category(ad_id := page.locator(".name").first.inner_text())
        before = read_percentages(page, ".selected .value")
        get_button(page, f"Click {ad_id}").click()
        expect(page.locator("#status")).to_contain_text(f"Previewed a click on {ad_id} for {user}.")
        viewed = [get_category(item_id) for item_id in fetch_event_items(demo, user)]
        true_ctr_rises = compute_true_ctr([*viewed, category], category) > compute_true_ctr(viewed, category)
        agreements.append((read_percentages(page, ".selected .value") > before) == true_ctr_rises)
    print(f"{sum(agreements)} of {len(agreements)} shoppers")
    assert len(agreements) == 20 and sum(agreements) >= 18


def test_largest_effect_comes_from_event_in_same_category(demo):
    hits, random_hit_rates = [], []
    for shopper in range(200, 400):
        ranking = fetch_ranking(demo, f"shopper-{shopper}")
        categories = np.array([get_category(event["item_id"]) for event in ranking["history"]])
        for score in ranking["scores"]:
            same = categories == get_category(score["ad_id"])
            if same.any() and not same.all():
                hits.append(same[np.argmax(score["effects"])])
                random_hit_rates.append(same.mean())
    print(f"{np.mean(hits):.1%} of {len(hits)} cases. Random choice gives {np.mean(random_hit_rates):.1%}")
    assert len(hits) > 500 and np.mean(hits) >= 0.8


def test_tour_raises_new_ad_and_conversions_win_auction(demo):
    before, after = np.array(re.findall(r"is number (\d) of .* ctr (\S+)", demo.output), float)
    assert after[0] < before[0] and after[1] > 2 * before[1]
    assert re.findall(r"new offer (wins|loses)", demo.output) == ["loses", "wins"]


def test_live_counts_last_two_idle_hours_and_page_reports_their_absence(page, demo):
    def rank_after_hours(hours):
        return fetch_ranking(
            demo, "shopper-1", timestamp=fetch_ranking(demo, "shopper-1")["timestamp"] + hours * 3_600_000
        )

    assert rank_after_hours(2)["live_counts"]
    page.route("**/v1/rank", lambda route: route.fulfill(json=rank_after_hours(23)))
    open_user(page, demo, "shopper-1")
    expect(page.locator("#counts")).to_contain_text("No live counts")


def test_page_shows_positive_and_negative_effects(page, demo):
    open_user(page, demo, "shopper-5")
    ranking = fetch_ranking(demo, "shopper-5")
    history = [event["item_id"] for event in ranking["history"]]
    expect(page.locator(".name")).to_have_text(get_ad_ids(ranking))
    expect(page.locator("#history .cause")).to_have_text(history[::-1])
    for index in (-1, 0):
        score = ranking["scores"][index]
        page.locator(".select").nth(index).click()
        expect(page.locator("#explained")).to_have_text(score["ad_id"])
        effects = [score["counts_effect"], *score["effects"][::-1]]
        assert read_percentages(page, ".effect") == pytest.approx(effects, abs=2e-3)
        for effect, bar in zip(effects, page.locator("#explanation .bar").all(), strict=True):
            if abs(effect) > max(map(abs, effects)) / 5:
                track, fill = bar.bounding_box(), bar.locator("i").bounding_box()
                assert (fill["x"] + fill["width"] / 2 > track["x"] + track["width"] / 2) == (effect > 0)
    strongest = history[np.argmax(score["effects"])]
    expect(page.locator("#summary")).to_contain_text(f"Strongest event for it: {strongest} (")


@at_both_sizes
def test_keyboard_click_keeps_ad_visible_and_focused(page, demo):
    open_user(page, demo, "shopper-6")
    last, stored = get_ad_ids(fetch_ranking(demo, "shopper-6"))[-1], fetch_event_items(demo, "shopper-6")
    page.locator(".select").last.focus()
    page.keyboard.press("Enter")
    expect(page.locator(".select").last).to_be_focused()
    expect_unobscured(page.locator(".select").last, page.locator("#explained"))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text(f"Previewed a click on {last} for shopper-6. Position 16 →")
    expect(page.locator(".name")).to_have_text(changed := get_ad_ids(fetch_ranking(demo, "shopper-6", what_if=[last])))
    assert changed[-1] != last and fetch_event_items(demo, "shopper-6") == stored
    expect(get_button(page, f"Click {last}")).to_be_focused()
    expect(page.locator("#history .label").first).to_have_text(f"{last} preview")
    expect_unobscured(get_button(page, f"Click {last}"), page.locator("#history li").first, page.locator("#status"))
    assert page.locator("html, .label").evaluate_all("(all) => all.every((it) => it.scrollWidth <= it.clientWidth)")

    get_button(page, "Undo").press("Enter")
    expect(page.locator(".name").last).to_have_text(last)
    expect(page.locator(".select").last).to_be_focused()


def test_guest_clicks_raise_ad_through_live_counts(page, demo):
    open_user(page, demo, "shopper-4")
    before = fetch_ranking(demo, "shopper-4")["scores"][5]
    page.locator(".select").nth(5).click()
    get_button(page, "With 10 clicks").dblclick()
    expect(page.locator("#status")).to_contain_text(
        re.compile("Stored 20 impressions and 10 events for guests.* Position 6 →")
    )
    ranking = fetch_ranking(demo, "shopper-4")
    after = ranking["scores"][index := get_ad_ids(ranking).index(before["ad_id"])]
    assert index < 5 and after["counts_effect"] > before["counts_effect"] + 0.01
    expect(page.locator(".selected .position")).to_have_text(str(index + 1))
    assert read_percentages(page, "#counts .effect") == pytest.approx([after["counts_effect"]], abs=5e-3)
    counts = demo.get(f"/v1/items/{before['ad_id']}").json()["counts"]
    assert counts["impressions"] > 20 and counts["clicks"] > 10
    expect(page.locator("#counts")).to_contain_text(
        f"{counts['impressions']:.0f} impressions, {counts['clicks']:.0f} clicks"
    )
    if path := os.environ.get("DIEN_SCREENSHOT"):
        page.mouse.move(0, 0)
        page.screenshot(path=path)
