// Drives the playground in the Chromium on PATH.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

const NAMES = ["chromium", "chromium-browser", "google-chrome"];

export function launch() {
  const paths = NAMES.flatMap((name) => process.env.PATH.split(delimiter).map((folder) => join(folder, name)));
  const executablePath = paths.find(existsSync);
  if (!executablePath) throw new Error(`None of these is on PATH: ${NAMES.join(", ")}`);
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/** Waits until no result is being fetched. */
export function settled(page) {
  return page.locator("[aria-busy=true]").first().waitFor({ state: "detached" });
}

/** Clicks a button, and waits for the results that it asks for. */
export async function press(page, name) {
  await page.getByRole("button", { name, exact: true }).click();
  await settled(page);
}
