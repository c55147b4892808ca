"""The playground and /docs in front of a service with keys, other models and untrusted ids."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from dien_engine.registry import ModelRegistry
from harness.processes import ServiceProcess
from harness.variants import publish_variant
from tests.deploy.playground.page import (
    ADMIN,
    MARKUP,
    RANKER,
    fetch_event_items,
    get_button,
    read_percentages,
    submit_query,
    wait_until_idle,
)

pytestmark = pytest.mark.deploy


def test_page_prompts_for_key_and_reports_invalid_key(page, service):
    page.goto(service.url)
    expect(page.get_by_role("alert")).to_have_text("Enter an admin key: this page reads histories.")
    for key, message in [("wrong", "is invalid"), (RANKER, "may only rank"), ("ключ", "is invalid")]:
        submit_query(page, "u1", "1", key)
        expect(page.get_by_role("alert")).to_contain_text(message)
    submit_query(page, "u1")
    latest = list(dict.fromkeys(fetch_event_items(service.http, "u1")[::-1]))[:16]
    assert sorted(page.locator(".name").all_inner_texts()) == sorted(latest)
    expect(page.get_by_role("alert")).to_be_empty()
    assert ADMIN not in page.url


@pytest.mark.parametrize("kind", ["din", "sum"])
def test_page_shows_effects_for_other_model_kinds(page, ads, redis_server, tmp_path, kind):
    version, items = (
        publish_variant(ModelRegistry(ads.directory / "models").open_live(), tmp_path, model=kind),
        ["1", "2"],
    )
    with ServiceProcess(version.path, redis_server.url) as service:
        rows = [{"user_id": "u", "item_id": item, "timestamp": n} for n, item in enumerate(items)]
        service.http.post("/v1/events", json={"events": rows}).raise_for_status()
        page.goto(f"{service.url}#user=u&ads=3")
        expect(page.locator("#history .cause")).to_have_text(items[::-1])
        effects = service.rank("u", ["3"], effects=True)["scores"][0]["effects"]
    displayed = read_percentages(page, "#history .effect")
    assert any(displayed) and displayed[::-1] == pytest.approx(effects, abs=max(map(abs, effects)) / 10)


def test_page_parses_quoted_ids_and_validates_context(page, service):
    page.goto(service.url)
    submit_query(page, "u2", '1, 2\n"3,4",5')
    assert sorted(page.locator(".name").all_inner_texts()) == ["1", "2", "3,4", "5"]
    invalid_contexts = {
        "slot home": "Cannot parse",
        "slot=home device=ios": "Cannot parse",
        "slot=home, colour=red": "colour",
    }
    for context, message in invalid_contexts.items():
        page.get_by_label("Context").fill(context)
        submit_query(page, "u2", "1, 2")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Context").fill(" slot = home, ")
    with page.expect_request("**/v1/rank") as sent:
        submit_query(page, "u2", "1, 2")
    assert sent.value.post_data_json["context"] == {"slot": "home"}
    rates = service.get_ctrs("u2", ["1", "2"], context={"slot": "home"})
    assert read_percentages(page, ".value") == pytest.approx(list(rates.values()), rel=0.02)


def test_store_requires_confirmation_outside_demo(page, service):
    stored, writes = fetch_event_items(service.http, "u3"), []
    page.on("request", lambda request: request.url.endswith(("/events", "/impressions")) and writes.append(request))
    page.goto(service.url)
    submit_query(page, "u3", "1, 2, 3")
    get_button(page, "Click 3").click()
    expect(page.locator("#history .label").first).to_have_text("3 preview")
    for name in ("Store", "With 10 clicks", "With no clicks"):  # without a listener, Playwright dismisses the dialog
        wait_until_idle(page)
        get_button(page, name).click()
    wait_until_idle(page)
    assert not writes
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, "Store").click()
    expect(page.locator("#status")).to_contain_text("Stored 1 impression and 1 event for u3. Position")
    assert fetch_event_items(service.http, "u3") == [*stored, "3"]


def test_markup_in_ids_is_rendered_as_text_under_strict_csp(page, service):
    user = "<b>/?#</b>"
    rows = [{"user_id": user, "item_id": item, "timestamp": n} for n, item in enumerate(MARKUP[::-1])]
    assert service.http.post("/v1/events", json={"events": rows}).is_success
    assert page.goto(service.url).headers["content-security-policy"].startswith("default-src 'none';")
    submit_query(page, user)
    expect(page.locator("#history .cause")).to_have_text(MARKUP)
    assert sorted(page.locator(".name").all_inner_texts()) == sorted(MARKUP)
    get_button(page, "Click <script>").click()
    expect(page.locator("#status")).to_contain_text(f"<script> for {user}")
    expect(page.locator("body :is(script, img, b)")).to_have_count(0)


def test_swagger_ui_sends_authorized_key(page, service):
    page.goto(f"{service.url}/docs#/rank/model_v1_model_get")
    page.locator(".auth-wrapper .authorize").click()
    page.locator(".modal-ux input").fill(RANKER)
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    get_button(page, "Try it out").click()
    with page.expect_response("**/v1/model") as reply:
        get_button(page, "Execute").click()
    assert reply.value.status == 200


def test_openapi_examples_succeed_on_demo(demo):
    schema, sent = demo.get("/openapi.json").json(), set()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            values = {parameter["name"]: quote(*parameter["examples"]) for parameter in operation.get("parameters", [])}
            bodies = [None]
            if "requestBody" in operation:
                name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                bodies = schema["components"]["schemas"][name]["examples"]
            for body in bodies:
                reply = demo.request(method, path.format(**values), json=body)
                assert reply.status_code == 200, (method, path, reply.text)
                assert '"unknown_ads":["' not in reply.text
                sent.add(path)
    assert {"/v1/rank", "/v1/events", "/v1/impressions", "/v1/items", "/v1/users/{user_id}"} <= sent
