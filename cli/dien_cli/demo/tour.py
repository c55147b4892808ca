"""The demo's output: a click changes a ranking, reported clicks raise a new ad, and conversions win it an auction."""

import json
import time
from collections.abc import Sequence

from dien_cli.demo.shop import CLICK_BID, CONVERSION_BID, GRADES, PRODUCTS
from dien_ctr.base_client import Row
from dien_ctr.client import Client, Ranking

SHOPPER = "shopper-1"
ADS = {f"classic {names[0]}": category for category, names in PRODUCTS.items()}
NEW_AD = "new offer"
IMPRESSIONS, CLICKS, CONVERSIONS = 60, 40, 30

_BACKDATE_MS = 125_000  # a row enters the live counts once it is two minutes old
_COUNT_TIMEOUT_SECONDS = 20


def run_tour(host: str, port: int, key: str) -> None:
    with Client(f"http://{host}:{port}", key, timeout=30) as client:
        _show_click(client)
        _show_auction(client, _show_new_ad(client))
    example = json.dumps({"user_id": SHOPPER, "candidates": list(ADS)[:2]})
    authorization = ' --header "Authorization: Bearer $KEY"' if key else ""
    print(f"\nServing on http://{host}:{port} until Ctrl-C. Open it for the playground, or try:")
    print(f"  curl {host}:{port}/v1/rank{authorization} --json '{example}'", flush=True)


def _show_click(client: Client) -> None:
    def print_ranking() -> list[str]:
        scores = client.rank(SHOPPER, ADS).scores
        for position, score in enumerate(scores, 1):
            print(f"  {position}. {score.ad_id:24} {score.ctr:.3f}")
        return [score.ad_id for score in scores]

    latest = [event["item_id"] for event in client.get_user(SHOPPER)["events"][-3:]]
    print(f"\n{SHOPPER} last viewed: {', '.join(latest)}\n\nPOST /v1/rank")
    clicked = f"classic {PRODUCTS[ADS[print_ranking()[-1]]][1]}"  # in the category of the lowest-ranked ad
    print(f"\nPOST /v1/events: {SHOPPER} clicks {clicked}\n\nPOST /v1/rank")
    client.add_events([{"user_id": SHOPPER, "item_id": clicked}])
    print_ranking()


def _show_new_ad(client: Client) -> list[Row]:
    """Return the impressions that were clicked."""
    category = ADS[client.rank(SHOPPER, ADS).scores[-1].ad_id]
    print(f"\nPOST /v1/items: {NEW_AD}, a {category} ad that was not in the training data")
    client.put_items([{"item_id": NEW_AD, "features": {"category": category, "price": GRADES["classic"]}}])

    def print_position() -> Ranking:
        ranking = client.rank(SHOPPER, [*ADS, NEW_AD])
        index = [score.ad_id for score in ranking.scores].index(NEW_AD)
        ctr = ranking.scores[index].ctr
        print(f"  {NEW_AD} is number {index + 1} of {len(ranking.scores)} for {SHOPPER}, with ctr {ctr:.3f}")
        return ranking

    latest_ms = print_position().timestamp - _BACKDATE_MS
    print(f"\nPOST /v1/impressions: in the last few minutes {IMPRESSIONS} other shoppers saw it, and {CLICKS} clicked")
    impressions: list[Row] = [
        {"user_id": f"shopper-{n + 100}", "item_id": NEW_AD, "timestamp": latest_ms - 3000 * n, "clicked": n < CLICKS}
        for n in range(IMPRESSIONS)
    ]
    _report_impressions(client, impressions, "impressions")
    print_position()
    return impressions[:CLICKS]


def _show_auction(client: Client, clicks: list[Row]) -> None:
    rival = client.rank(SHOPPER, ADS).scores[0].ad_id

    def print_auction() -> None:
        candidates = [{"ad_id": rival, "bid": CLICK_BID}, {"ad_id": NEW_AD, "cpa_bid": CONVERSION_BID}]
        for outcome, score in zip(("wins", "loses"), client.rank(SHOPPER, candidates).scores, strict=True):
            price = f"cvr {score.cvr:.3f} × cpa_bid {CONVERSION_BID}" if score.ad_id == NEW_AD else f"bid {CLICK_BID}"
            print(f"  {score.ad_id} {outcome}: ctr {score.ctr:.3f} × {price} = value {score.value:.3f}")

    print(f"\nPOST /v1/rank: {rival} bids for a click, and {NEW_AD} for a conversion")
    print_auction()
    print(f"\nPOST /v1/impressions: {CONVERSIONS} of the {CLICKS} clicks on {NEW_AD} convert")
    conversions = [{**click, "conversion_timestamp": click["timestamp"] + 1000} for click in clicks[:CONVERSIONS]]
    _report_impressions(client, conversions, "conversions")
    print_auction()


def _report_impressions(client: Client, rows: Sequence[Row], count_name: str) -> None:
    """Counting is asynchronous, so wait until the ad's count of `count_name` includes the rows."""
    client.add_impressions(rows)
    deadline = time.monotonic() + _COUNT_TIMEOUT_SECONDS
    while not client.get_item(NEW_AD)["counts"][count_name] and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(0.7)  # the worker's count cache is invalidated by polling
