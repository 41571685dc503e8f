// Takes the README's picture: a view's first example, as answered by the server at URL.

import { fileURLToPath } from "node:url";
import { launch, press } from "./browser.js";

const BUTTONS = { Ask: "Ask", Detect: "Check" };
const [url, view = "Ask", path = fileURLToPath(new URL("../../docs/playground.png", import.meta.url))] =
  process.argv.slice(2);
if (!url || !BUTTONS[view]) {
  console.error("Usage: node tests/playground/screenshot.js URL [Ask|Detect] [FILE]");
  process.exit(2);
}

const browser = await launch();
try {
  const page = await browser.newPage({ viewport: { width: 1200, height: 600 }, deviceScaleFactor: 1.5 });
  page.setDefaultTimeout(180_000);
  await page.goto(url);
  await page.getByRole("tab", { name: view }).click();
  await press(page, BUTTONS[view]);
  const errors = await page.getByRole("alert").allTextContents();
  if (errors.length) throw new Error(errors.join("\n"));
  await page.screenshot({ path, fullPage: true });
  console.log(path);
} finally {
  await browser.close();
}
