// The playground against the real binary. The tiny model writes noise, so the page is compared with the API's own
// answers, and a reply is scripted only where the model cannot be made to give it.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { launch, press, settled } from "./browser.js";
import { serve } from "./server.js";

const CHAT = "v1/chat/completions";
const DETECT = "v1/detect";
const MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp; </div>';

let browser, server;
before(async () => {
  server = await serve();
  browser = await launch();
});
after(async () => {
  server?.stop();
  await browser?.close();
});

/** Every test also fails on a script error, a breach of the page's policy, or a request outside `url`. */
function pageTest(name, body, options) {
  test(name, async (t) => {
    const page = await browser.newPage(options);
    t.after(() => page.close());
    const faults = [];
    let base;
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => /Content.Security.Policy/i.test(message.text()) && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(base) || faults.push(request.url()));
    const open = (url = server.url) => page.goto((base = url));
    await body({ page, open, t });
    assert.deepEqual(faults, []);
  });
}

async function post(path, body) {
  const response = await fetch(server.url + path, { method: "POST", body: JSON.stringify(body) });
  return response.json();
}

const unstreamed = (request) => post(CHAT, { ...request, stream: false, stream_options: null });
const text = (page, selector) => page.locator(selector).textContent();
const texts = (page, selector) => page.locator(selector).allTextContents();
const spanTexts = (detection) => detection.spans.map((span) => span.text);
const focused = (page) => page.evaluate(() => document.activeElement.id);

/** The bodies that the page posts during `action`. */
async function posted(page, action) {
  const bodies = [];
  const record = (request) => request.method() === "POST" && bodies.push(request.postDataJSON());
  page.on("request", record);
  await action();
  await settled(page);
  page.off("request", record);
  return bodies;
}

async function fill(page, fields) {
  for (const [id, value] of Object.entries(fields)) await page.fill(`#${id}`, value);
}

async function ask(page, fields) {
  await fill(page, { question: "Who wrote it?", passages: "", "max-tokens": "24", ...fields });
  const bodies = await posted(page, () => press(page, "Ask"));
  const withContrast = (value) => bodies.find((body) => body.contrast === value);
  return { plain: withContrast(false), contrasted: withContrast(undefined) };
}

async function detect(page, fields) {
  await page.getByRole("tab", { name: "Detect" }).click();
  await fill(page, fields);
  const [request] = await posted(page, () => press(page, "Check"));
  return request;
}

function scriptChat(page, chunks) {
  const body = chunks.map((chunk) => `data: ${chunk === "[DONE]" ? chunk : JSON.stringify(chunk)}\n\n`).join("");
  return page.route(server.url + CHAT, (route) => route.fulfill({ contentType: "text/event-stream", body }));
}

function tokenChunk(content, { bytes = Buffer.from(content), changed = false } = {}) {
  const entry = { bytes: [...bytes], changed, original_logprob: Math.log(0.25), weak_logprob: Math.log(0.05) };
  return { choices: [{ delta: { content }, logprobs: { content: [entry] } }] };
}

async function tabTo(page, selector, key = "Tab") {
  for (let presses = 0; presses < 30; presses++) {
    await page.keyboard.press(key);
    if (await page.locator(`${selector}:focus`).count()) return;
  }
  assert.fail(`${key} never reaches ${selector}`);
}

pageTest("the page names the model, under a policy that allows nothing from outside", async ({ page, open }) => {
  const response = await open();
  assert.match(response.headers()["content-security-policy"], /default-src 'none'/);
  const models = await (await fetch(`${server.url}v1/models`)).json();
  await page.getByText(models.data[0].id, { exact: true }).waitFor();
});

pageTest("both answers are the API's, and only the contrasted one has changed tokens", async ({ page, open }) => {
  await open();
  const requests = await ask(page, { alpha: "0", beta: "0.5" });
  for (const [card, request] of Object.entries(requests)) {
    assert.deepEqual([request.temperature, request.max_tokens, request.documents], [0, 24, undefined]);
    assert.equal(await text(page, `#${card} .text`), (await unstreamed(request)).choices[0].message.content);
  }
  assert.notDeepEqual(await texts(page, "#contrasted .changed"), []);
  assert.deepEqual(await texts(page, "#plain .changed"), []);
  const { contrast } = await unstreamed(requests.contrasted);
  const applied = new RegExp(` ${contrast.changed_tokens} changed · α 0 · β 0.5$`);
  assert.match(await text(page, "#contrasted .status"), applied);
});

pageTest("a slider leaves its value to the server until moved, and again once reset", async ({ page, open, t }) => {
  const tuned = await serve("--contrast-alpha", "0.35", "--contrast-beta", "40");
  t.after(tuned.stop);
  await open(tuned.url);
  const sent = async (fields) => {
    const { contrasted } = await ask(page, fields);
    return [contrasted.contrast_alpha, contrasted.contrast_beta];
  };
  assert.deepEqual(await sent(), [undefined, undefined]);
  await page.getByText("server default (0.35)").waitFor();
  await page.getByText("server default (40)").waitFor();
  assert.deepEqual(await sent({ alpha: "0.6" }), [0.6, undefined]);
  await press(page, "Reset alpha");
  assert.deepEqual(await sent(), [undefined, undefined]);
});

pageTest("passages go as documents, and the spans that they do not support are underlined", async ({ page, open }) => {
  await open();
  const requests = await ask(page, { passages: "Ada wrote it.\nIn 1843.\n \nIt is long.\n" });
  for (const [card, request] of Object.entries(requests)) {
    assert.deepEqual(request.documents, ["Ada wrote it.\nIn 1843.", "It is long."]);
    assert.deepEqual(await texts(page, `#${card} u`), spanTexts((await unstreamed(request)).choices[0].detection));
    assert.match(await text(page, `#${card} .verdict`), /flagged/);
  }
});

pageTest("marks keep their place past split characters, hidden tokens and reasoning", async ({ page, open }) => {
  const emoji = Buffer.from("😀");
  await scriptChat(page, [
    { choices: [{ delta: { reasoning_content: "Hm.\n" } }] },
    tokenChunk("", { bytes: Buffer.from("Hm.") }),
    tokenChunk("", { bytes: Buffer.from("</think>") }),
    tokenChunk("In", { bytes: Buffer.from(" In") }),
    tokenChunk("", { bytes: emoji.subarray(0, 2) }),
    tokenChunk("😀", { bytes: emoji.subarray(2), changed: true }),
    tokenChunk(" Par", { changed: true }),
    tokenChunk("is."),
    { choices: [{ delta: {}, detection: { spans: [{ start: 4, end: 9, score: 0.9 }] } }] },
    "[DONE]",
  ]);
  await open();
  await ask(page);
  assert.equal(await text(page, "#contrasted .text"), "Hm.\nIn😀 Paris.");
  assert.deepEqual(await texts(page, "#contrasted .changed"), ["😀", "Par"]);
  assert.deepEqual(await texts(page, "#contrasted u"), ["Paris"]);
  await page.locator("#contrasted .changed").last().hover();
  assert.equal(await text(page, "#contrasted .readout"), '"Par" original 25.0% · weak 5.0% · changed by contrast');
});

pageTest("Stop cancels both requests, and the next question works", async ({ page, open }) => {
  // Never answered, since the tiny model would finish first.
  await page.route(server.url + CHAT, () => {});
  await open();
  const cancelled = [true, false].map((isPlain) =>
    page.waitForEvent("requestfailed", (request) => (request.postDataJSON().contrast === false) === isPlain));
  await page.click("#send");
  await press(page, "Stop");
  await Promise.all(cancelled);
  assert.deepEqual(await texts(page, "#ask .status"), ["Stopped", "Stopped"]);
  assert.equal(await focused(page), "send");
  await page.unroute(server.url + CHAT);
  await ask(page);
  assert.match(await text(page, "#contrasted .status"), /^\d+ tokens?/);
});

pageTest("the heat map shows the API's scores and spans, and follows the threshold", async ({ page, open }) => {
  await open();
  const fields = { source: "Ada was born in London.", "detect-question": "Where?", text: "😀 She was born\nin 巴黎." };
  const request = await detect(page, fields);
  assert.deepEqual(request, { source: fields.source, question: "Where?", text: fields.text });
  const detection = await post(DETECT, request);
  assert.equal(await text(page, "#heat-map .text"), fields.text);
  assert.deepEqual(await texts(page, "#heat-map u"), spanTexts(detection));
  const shades = await page.$$eval(".heat", (nodes) => nodes.map((node) => +node.style.getPropertyValue("--score")));
  const scores = detection.tokens.filter((token) => token.text).map((token) => token.score);
  assert.deepEqual(new Set(shades), new Set(scores));

  const [again] = await posted(page, () => page.fill("#threshold", "0"));
  assert.deepEqual(again, { ...request, threshold: 0 });
  const flagged = spanTexts(await post(DETECT, again));
  assert.notDeepEqual(flagged, []);
  assert.deepEqual(await texts(page, "#heat-map u"), flagged);
  assert.deepEqual(await texts(page, "#heat-map .findings q"), flagged);
});

pageTest("a text with no source is checked closed-book", async ({ page, open }) => {
  await open();
  await detect(page, { source: " " });
  assert.match(await text(page, "#heat-map .status"), /closed book/);
});

pageTest("every example runs", async ({ page, open }) => {
  await open();
  await page.fill("#max-tokens", "4");
  for (const name of ["Ask", "Detect"]) {
    await page.getByRole("tab", { name }).click();
    for (const example of await page.getByRole("group", { name: "Examples" }).getByRole("button").all()) {
      assert.notDeepEqual(await posted(page, () => example.click()), []);
      assert.deepEqual(await page.getByRole("alert").allTextContents(), []);
    }
  }
});

pageTest("a refused request shows the server's message until the next one", async ({ page, open }) => {
  await open();
  const { plain } = await ask(page, { question: "word ".repeat(2000) });
  assert.equal(await text(page, "#plain .error"), (await post(CHAT, plain)).error.message);
  await ask(page);
  assert.equal(await text(page, "#plain .error"), "");
});

pageTest("a stream that fails or breaks off keeps its text and says so", async ({ page, open }) => {
  await open();
  const failure = { error: { message: "The engine stopped." } };
  for (const [message, ...ending] of [[/engine stopped/, failure], [/closed/]]) {
    await scriptChat(page, [tokenChunk("Half"), ...ending]);
    await ask(page);
    assert.equal(await text(page, "#plain .text"), "Half");
    assert.match(await text(page, "#plain .error"), message);
  }
});

pageTest("a server that has gone is reported", async ({ page, open }) => {
  await open();
  await page.route(server.url + DETECT, (route) => route.abort());
  await detect(page, {});
  assert.match(await text(page, "#heat-map .error"), /cannot be reached/);
});

pageTest("the API key is asked for, checked, sent, and kept in memory only", async ({ page, open, t }) => {
  const locked = await serve("--api-key", "open-sesame");
  t.after(locked.stop);
  await open(locked.url);
  await page.locator("#key[type=password]:focus").waitFor();
  await page.keyboard.type("wrong\n");
  await page.getByText("The API key is missing or wrong").waitFor();
  await page.keyboard.type("open-sesame\n");
  await page.locator("#key").waitFor({ state: "hidden" });
  assert.equal(await focused(page), "question");
  await ask(page);
  assert.match(await text(page, "#contrasted .status"), /^\d+ tokens?/);
  await detect(page, {});
  assert.match(await text(page, "#heat-map .status"), /^Score/);

  const stored = await page.evaluate(() => [localStorage.length, sessionStorage.length, document.cookie]);
  assert.deepEqual([...stored, page.url()], [0, 0, "", locked.url]);
  await page.reload();
  await page.locator("#key:focus").waitFor();
});

pageTest("the keyboard alone works both views", async ({ page, open }) => {
  await open();
  await tabTo(page, "#question");
  await page.keyboard.press("ControlOrMeta+A");
  await page.keyboard.type("Why?");
  await tabTo(page, "#alpha");
  await page.keyboard.press("ArrowRight");
  await tabTo(page, "#send");
  const asked = await posted(page, () => page.keyboard.press("Enter"));
  assert.ok(asked.some((body) => body.messages[0].content === "Why?" && body.contrast_alpha === 0.11));
  await tabTo(page, "#contrasted .text");
  assert.match(await text(page, "#contrasted .readout"), /original .*% · weak .*%/);

  await tabTo(page, "#ask-tab", "Shift+Tab");
  await page.keyboard.press("ArrowRight");
  await tabTo(page, "#text");
  const [request] = await posted(page, () => page.keyboard.press("Control+Enter"));
  const { tokens } = await post(DETECT, request);
  await tabTo(page, "#heat-map .text");
  for (const [key, token] of [["ArrowRight", tokens[1]], ["End", tokens.at(-1)], ["Home", tokens[0]]]) {
    await page.keyboard.press(key);
    const readout = await text(page, "#heat-map .readout");
    assert.ok(readout.includes(`${token.text.trim()}" score ${token.score.toFixed(2)}`), `${key}: ${readout}`);
  }
});

pageTest("nothing overflows a phone's width, even with long words", async ({ page, open }) => {
  const overflow = () => page.$eval("html", (root) => root.scrollWidth - root.clientWidth);
  const word = "w".repeat(120);
  await scriptChat(page, [tokenChunk(word), { error: { message: word } }]);
  await open();
  await ask(page, { alpha: "0.5" });
  assert.equal(await overflow(), 0);
  await detect(page, { text: word, threshold: "0" });
  assert.equal(await text(page, "#heat-map .text"), word);
  assert.equal(await overflow(), 0);
}, { viewport: { width: 360, height: 740 } });

pageTest("markup from a model, an error or a user stays text", async ({ page, open }) => {
  await scriptChat(page, [tokenChunk(MARKUP, { changed: true }), { error: { message: MARKUP } }]);
  await open();
  await ask(page);
  await page.locator("#contrasted .text").focus();
  await detect(page, { text: MARKUP, threshold: "0" });
  for (const selector of ["#contrasted .text", "#contrasted .error", "#heat-map .text"]) {
    assert.equal(await text(page, selector), MARKUP);
  }
  assert.equal(await page.locator("img, b:text('bold')").count(), 0);
});

pageTest("it works under a path prefix", async ({ page, open }) => {
  const prefix = `${server.url}behind/a/proxy/`;
  const strip = (route) => route.continue({ url: route.request().url().replace(prefix, server.url) });
  await page.route(`${prefix}**`, strip);
  await open(prefix);
  await ask(page);
  await detect(page, {});
  assert.deepEqual(await texts(page, ".error:not(:empty)"), []);
});
