// Ids are user input, so they are inserted only as text nodes. The API key is stored only in its input field.

const $ = (id) => document.getElementById(id);
const TIMEOUT_SECONDS = 10;
const MAX_ADS = 50;
const GUEST_IMPRESSIONS = 20;
const BACKDATE_MS = 120_000; // a row enters the live counts once it is this old

let demo = null;
let model = null;
let query = null; // the request whose reply is displayed
let reply = null;
let selected = null; // one of reply.scores, or null
let previewClicks = []; // each keeps its timestamp, which makes storing it idempotent
let sampleText = ""; // the ad ids that the page last wrote into the Ads field
let clockSkewMs = 0;
let firstClickTarget = null; // of the current double-click or longer sequence
let actionQueue = Promise.resolve();

const getNow = () => Date.now() + clockSkewMs;
const setStatus = (text) => ($("status").textContent = text);
const createElement = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const getUserName = () => query.user_id || "a guest";
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// API calls

async function callApi(path, body) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.replace(/[^ -~]/g, "?")}` };
  const signal = AbortSignal.timeout(1000 * TIMEOUT_SECONDS);
  const request = fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  const response = await request.catch(() => null);
  const result = await response?.json().catch(() => undefined);
  if (response?.ok && result !== undefined) return result;
  if (signal.aborted) throw new Error(`The service did not respond within ${TIMEOUT_SECONDS} seconds.`);
  if (!response) throw new Error("The service cannot be reached. Is it running?");
  if (response.status === 401 || response.status === 403) {
    $("key-field").hidden = false;
    $("key").focus();
  }
  if (response.status !== 401) throw new Error(result?.detail ?? `The service failed, with HTTP ${response.status}.`);
  throw new Error(key ? "That key is invalid. Enter an admin key." : "Enter an admin key: this page reads histories.");
}

const fetchCounts = async (adId) => (await callApi(`v1/items/${encodeURIComponent(adId)}`)).counts;

// Actions run sequentially, so that a slow reply cannot overwrite a later one.
function enqueueAction(action) {
  actionQueue = actionQueue.then(async () => {
    $("error").textContent = "";
    $("waiting").hidden = false;
    const error = await action().then(() => null, (error) => error);
    const focused = document.activeElement;
    $("waiting").hidden = true;
    $("error").textContent = error?.message ?? "";
    $("preview-actions").hidden = $("store-note").hidden = !previewClicks.length;
    $("retry").hidden = !error;
    onPress($("retry"), () => enqueueAction(action));
    if (!focused.checkVisibility()) document.querySelector(".selected .select")?.focus();
  });
}

// Ignores the second click of a double-click, which would repeat the action or hit another ad.
function onPress(button, handler) {
  button.onclick = (event) => event.detail < 2 && $("waiting").hidden && handler();
}

// Rendering

const toDisplayUnit = (value) => (reply.calibrated ? 100 * value : value);
const formatRate = (rate) => (reply.calibrated ? `${toDisplayUnit(rate).toPrecision(3)}%` : rate.toPrecision(4));

// Shows two significant digits of `largest`, so that a column is aligned.
function formatEffect(effect, largest = Math.abs(effect)) {
  const digits = Math.min(8, Math.max(1, 1 - Math.floor(Math.log10(toDisplayUnit(largest || 1)))));
  const magnitude = Math.abs(toDisplayUnit(effect)).toFixed(digits);
  return Number(magnitude) ? `${effect > 0 ? "+" : "−"}${magnitude}` : magnitude;
}

function formatAge(timestamp) {
  const seconds = (getNow() - timestamp) / 1000;
  const unit = Object.entries({ d: 86400, h: 3600, min: 60 }).find(([, size]) => seconds >= size);
  return unit ? `${Math.floor(seconds / unit[1])} ${unit[0]} ago` : "just now";
}

function createRow(template, texts, fraction) {
  const row = document.importNode($(template).content.firstElementChild, true);
  for (const [name, text] of Object.entries(texts)) row.querySelector(`.${name}`).textContent = text;
  row.querySelector(".bar").style.setProperty("--fraction", Math.abs(fraction) || 0);
  row.classList.toggle("negative", fraction < 0);
  return row;
}

function createAdRow(score, index, rise) {
  const { ad_id, ctr } = score;
  const notes = [rise && `${rise > 0 ? "▲" : "▼"} ${Math.abs(rise)}`, reply.unknown_ads.includes(ad_id) && "unknown"];
  const texts = { position: index + 1, name: ad_id, note: notes.filter(Boolean).join(" "), value: formatRate(ctr) };
  const row = createRow("ad", texts, ctr / reply.scores[0].ctr);
  if (rise) row.querySelector(".note").classList.add(rise > 0 ? "up" : "down");
  row.querySelector(".select").onclick = (event) => event.detail < 2 && selectAd(score);
  row.querySelector(".click").ariaLabel = `Click ${ad_id}`;
  onPress(row.querySelector(".click"), () => enqueueAction(() => previewClick(ad_id)));
  return row;
}

function renderExplanation({ ad_id, cvr, effects, counts_effect }) {
  const names = reply.history.map((event) => event.item_id || Object.values(event.features ?? {}).join(", "));
  const largest = Math.max(...[...effects, counts_effect ?? 0].map(Math.abs));
  const createEffectRow = (texts, effect) =>
    createRow("effect", { ...texts, effect: formatEffect(effect, largest) }, effect / largest);
  const rows = reply.history.map(({ timestamp, action }, index) => {
    const note = index < names.length - query.what_if.length ? (action ?? "") : "preview";
    return createEffectRow({ age: formatAge(timestamp), cause: names[index], note }, effects[index]);
  });
  $("history").replaceChildren(...rows.reverse());
  $("counts").replaceChildren(
    reply.live_counts
      ? createEffectRow({ age: "recent", cause: "Live counts" }, counts_effect)
      : createElement("li", `No live counts: ${model.live_counts ? "a feed has stopped" : "the model has none"}.`),
  );
  if (reply.live_counts) renderCounts(ad_id, $("counts").appendChild(createElement("li", "…")));

  const [best, worst] = [Math.max, Math.min].map((select) => effects.indexOf(select(...effects)));
  const describeEvent = (index) => `${names[index]} (${formatAge(reply.history[index].timestamp)})`;
  const sentences = [
    !names.length && "No history yet. Click an ad.",
    effects[best] > largest / 100 && `Strongest event for it: ${describeEvent(best)}.`,
    effects[worst] < -largest / 100 &&
      `Strongest against it: ${names[worst] === names[best] ? "another " : ""}${describeEvent(worst)}.`,
    cvr !== undefined && `${formatRate(cvr)} of its clicks are expected to convert.`,
    reply.degraded && "The history or the counts may be incomplete.",
  ];
  $("explained").textContent = ad_id;
  $("summary").textContent = sentences.filter(Boolean).join(" ");
}

async function renderCounts(adId, target) {
  const counts = await fetchCounts(adId).catch(() => null);
  const nouns = model.calibrated ? ["event", "impression", "click"] : ["event"];
  if ("cvr" in reply.scores[0]) nouns.push("conversion");
  const totals = counts && nouns.map((noun) => formatCount(Math.round(counts[`${noun}s`]), noun));
  target.textContent = counts
    ? `${totals.join(", ")} (half-life ${counts.half_life_days} days). Its fields and the user are counted too.`
    : "The ad's counts could not be read.";
}

function updateScrollHint() {
  const { bottom } = $("history").getBoundingClientRect();
  const count = [...$("history").children].filter((row) => row.getBoundingClientRect().bottom > bottom + 1).length;
  $("scroll-hint").textContent = count ? `↓ Scroll for ${formatCount(count, "older event")}` : "";
}

// Moving the explanation or replacing the rows drops the focus, so it is restored to the equivalent control.
function selectAd(score, rows = [...$("ranking").children]) {
  const focused = document.activeElement;
  const selectedRow = rows[reply.scores.indexOf((selected = score))];
  $("explanation").hidden = !score;
  (selectedRow ?? $("result")).append($("explanation"));
  if (!rows[0].isConnected) $("ranking").replaceChildren(...rows);
  for (const row of rows) {
    row.classList.toggle("selected", row === selectedRow);
    row.querySelector(".select").ariaExpanded = row === selectedRow;
  }
  if (!score) return;
  renderExplanation(score);
  updateScrollHint();
  (focused.isConnected ? focused : selectedRow.querySelector(`.${focused.className}`)).focus({ preventScroll: true });
  for (const element of [selectedRow, selectedRow.firstElementChild]) element.scrollIntoView({ block: "nearest" });
}

// Displays the ranking with `adId` selected, or else the top ad. Returns a description of how `adId` moved.
async function rankAds(request, adId) {
  const previous = adId ? reply.scores : [];
  const findIndex = (scores, id) => scores.findIndex((score) => score.ad_id === id);
  reply = await callApi("v1/rank", { ...request, effects: true, top_k: MAX_ADS, timeout_ms: 800 * TIMEOUT_SECONDS });
  [query, clockSkewMs] = [request, reply.timestamp - Date.now()];
  $("ranked-for").textContent = getUserName();
  $("measure").textContent = reply.calibrated ? "click rate" : "score: an order, not a click rate";
  $("unit").textContent = `what each row adds${reply.calibrated ? ", in percentage points" : " to the score"}`;
  $("welcome").hidden = true;
  $("result").hidden = false;
  const rows = reply.scores.map((score, index) => {
    const previousIndex = findIndex(previous, score.ad_id);
    return createAdRow(score, index, previousIndex < 0 ? 0 : previousIndex - index);
  });
  const [from, to] = [findIndex(previous, adId), findIndex(reply.scores, adId)];
  selectAd(reply.scores[adId ? to : 0] ?? null, rows);
  if (adId && to < 0) return `${adId} is no longer among the best ${MAX_ADS}. Select another ad.`;
  if (from < 0) return "";
  const [before, after] = [previous[from], selected];
  const changes = [
    `Position ${from + 1} → ${to + 1}`,
    `${reply.calibrated ? "click rate" : "score"} ${formatRate(before.ctr)} → ${formatRate(after.ctr)}`,
  ];
  if ("counts_effect" in before && reply.live_counts) {
    changes.push(`effect of live counts ${formatEffect(before.counts_effect)} → ${formatEffect(after.counts_effect)}`);
  }
  return `${changes.join(", ")}.`;
}

// User actions

async function setPreviewClicks(clicks, adId) {
  const change = await rankAds({ ...query, what_if: clicks.map((click) => click.item_id) }, adId);
  previewClicks = clicks;
  return change;
}

async function previewClick(item_id) {
  const change = await setPreviewClicks([...previewClicks, { item_id, timestamp: getNow(), writes: {} }], item_id);
  setStatus(`Previewed a click on ${item_id} for ${getUserName()}. ${change}`);
}

async function undoClick() {
  if (!previewClicks.length) return;
  const { item_id, writes } = previewClicks.at(-1);
  const change = await setPreviewClicks(previewClicks.slice(0, -1), item_id);
  const remaining = Object.entries(writes).map(([noun, state]) => `its ${noun} ${state}`).join(" and ");
  const click = `a click on ${item_id} for ${getUserName()}`;
  setStatus(`${remaining ? `Removed the preview of ${click}, but ${remaining}` : `Undid ${click}`}. ${change}`);
}

// Each of `rows` becomes an impression if the model reads impressions, and an event if it is clicked.
function storeRows(description, rows, remainingClicks) {
  const warning = `Store ${description}? It changes real rankings and later training, and cannot be undone.`;
  if (!demo && !confirm(warning)) return;
  const { user_id } = rows[0];
  const adId = rows.at(-1).item_id;
  const impressions = rows.map(({ item_id, timestamp, clicked }) => {
    const impression_id = `playground-${timestamp}`;
    return { user_id, item_id, impression_id, timestamp: timestamp - BACKDATE_MS, clicked, context: query.context };
  });
  // A user's event enters the history immediately. A guest's only enters the counts.
  const events = rows
    .filter((row) => row.clicked)
    .map(({ item_id, timestamp }) => ({ user_id, item_id, timestamp: timestamp - (user_id ? 0 : BACKDATE_MS) }));

  async function postRows(noun, batch) {
    for (const { writes = {} } of rows) writes[noun] ??= "may have been stored";
    const { stored } = await callApi(`v1/${noun}s`, { [`${noun}s`]: batch });
    for (const { writes = {} } of rows) if (stored === batch.length) writes[noun] = "was stored";
    setStatus(`Stored ${formatCount(stored, noun)}.`);
    const isPartial = stored < batch.length;
    return { stored, isPartial, text: `${isPartial ? `${stored} of ` : ""}${formatCount(batch.length, noun)}` };
  }

  enqueueAction(async () => {
    setStatus(`Storing ${description}…`);
    const counts = model.calibrated && model.live_counts && (await fetchCounts(adId));
    const results = model.calibrated ? [await postRows("impression", impressions)] : [];
    if (events.length) results.push(await postRows("event", events));
    [previewClicks, query] = [remainingClicks, { ...query, what_if: remainingClicks.map((click) => click.item_id) }];
    const sentences = [
      `Stored ${results.map(({ text }) => text).join(" and ")} for ${user_id || "guests, who have no history"}.`,
      results.some(({ isPartial }) => isPartial) && "Rows dated before a user's deletion are rejected.",
    ].filter(Boolean);
    setStatus(sentences.join(" "));
    if (counts && results[0].stored) await waitForCounts(adId, counts);
    setStatus([...sentences, await rankAds(query, adId)].join(" "));
  });
}

// Counting is asynchronous. A repeated or capped row never changes the counts, so this times out silently.
async function waitForCounts(adId, previous) {
  const deadline = Date.now() + 4000;
  while (Date.now() < deadline && (await fetchCounts(adId)).impressions < previous.impressions + 0.5) await sleep(200);
  await sleep(700); // the workers' count caches are invalidated by polling
}

function storeGuestImpressions(clickCount) {
  const [item_id, now] = [selected.ad_id, getNow()];
  const createImpression = (_, n) => ({ user_id: "", item_id, timestamp: now - n, clicked: n < clickCount });
  const description = `${GUEST_IMPRESSIONS} impressions of ${item_id} with ${formatCount(clickCount, "click")}`;
  storeRows(description, Array.from({ length: GUEST_IMPRESSIONS }, createImpression), previewClicks);
}

function parseContext(text) {
  const pairs = text.split(/[,;&]/).filter((pair) => pair.trim());
  const context = pairs.map((pair) => pair.split("=").map((part) => part.trim()));
  if (context.every((parts) => parts.length === 2 && parts.every(Boolean))) return Object.fromEntries(context);
  throw new Error(`Cannot parse the context. Write it as ${$("context").placeholder || "name=value"}`);
}

// An empty field is filled with a sample, to which the user can append.
async function resolveAds(userId) {
  const text = $("ads").value === sampleText ? "" : $("ads").value;
  const matches = [...text.matchAll(/"([^"\n]+)"(?= *(?:[,\n]|$))|[^\s,][^,\n]*/g)];
  if (matches.length) return matches.map(([id, quoted]) => (quoted ?? id).trim());
  const { events = [] } = userId && !demo ? await callApi(`v1/users/${encodeURIComponent(userId)}`) : {};
  const ads = demo?.ads ?? [...new Set(events.map((event) => event.item_id).filter(Boolean).reverse())].slice(0, 16);
  if (!ads.length) throw new Error("This user has no history to take ads from. Enter some ad ids.");
  $("ads").value = ads.map((id) => (id.includes(",") ? `"${id}"` : id)).join(", ");
  sampleText = $("ads").value;
  return ads;
}

async function loadModelInfo() {
  demo = await callApi("playground.json");
  $("users").replaceChildren(...(demo?.users ?? []).map((user) => createElement("option", user)));
  model = await callApi("v1/model");
  const labels = [model.kind.toUpperCase(), model.version, model.device.toUpperCase(), demo && "simulated shop"];
  $("model").replaceChildren(...labels.filter(Boolean).map((label) => createElement("li", label)));
  const names = Object.keys(model.features.context ?? {});
  $("context-field").hidden = !names.length && !$("context").value;
  $("context").placeholder = names.map((name) => `${name}=…`).join(", ");
  $("guests").hidden = !(model.calibrated && model.live_counts);
}

async function submitQuery() {
  const isTyped = ([name, text]) => text && (name !== "ads" || text !== sampleText);
  const fields = [...new FormData($("query"))].filter(isTyped);
  history.replaceState(null, "", `#${new URLSearchParams(fields)}`); // a fragment is never sent to a server
  await loadModelInfo();
  const user_id = $("user").value.trim();
  const candidates = [...new Set(await resolveAds(user_id))];
  await rankAds({ user_id, candidates, context: parseContext($("context").value), what_if: [] });
  previewClicks = [];
  $("store-note").textContent = [
    user_id ? "Store saves each click as an event" : "A guest has no history: Store only counts each click as an event",
    model.calibrated ? " and adds a clicked impression, which the preview does not include." : ".",
  ].join("");
  $("ranked-for").scrollIntoView({ block: "nearest" });
  setStatus(candidates.length > MAX_ADS ? `These are the best ${MAX_ADS} of ${candidates.length} ads.` : "");
}

async function loadFromUrl() {
  const fields = new URLSearchParams(location.hash.slice(1));
  for (const name of ["user", "ads", "context"]) $(name).value = fields.get(name) ?? "";
  if (fields.size) return submitQuery();
  await loadModelInfo();
  if (!demo) return;
  $("user").value ||= demo.users[0];
  await submitQuery();
  scrollTo(0, 0);
}

$("query").onsubmit = (event) => {
  event.preventDefault();
  enqueueAction(submitQuery);
};
// Every rapid press of Undo counts, unless the sequence began on another element that Undo has since covered.
addEventListener("click", (event) => event.detail < 2 && (firstClickTarget = event.target));
$("undo").onclick = ({ detail, target }) => (detail < 2 || target === firstClickTarget) && enqueueAction(undoClick);
onPress($("store"), () => {
  const rows = previewClicks.map((click) => ({ ...click, user_id: query.user_id, clicked: true }));
  storeRows(`${formatCount(rows.length, "click")} for ${getUserName()}`, rows, []);
});
onPress($("with-clicks"), () => storeGuestImpressions(GUEST_IMPRESSIONS / 2));
onPress($("without-clicks"), () => storeGuestImpressions(0));
$("history").onscroll = onresize = updateScrollHint;
onhashchange = () => enqueueAction(loadFromUrl);
enqueueAction(loadFromUrl);
