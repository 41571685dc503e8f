// Runs $BINARY (default: target/release/icd) with a tiny model.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const ROOT = fileURLToPath(new URL("../..", import.meta.url));
const BANNER = "Listening on ";
const MODEL = ["--model", "tests/fixtures/models/llama", "--weak-adapter", "tests/fixtures/adapters/llama-top"];

export async function serve(...flags) {
  const args = ["serve", "--host", "127.0.0.1", "--port", "0", "--threads", "1", ...MODEL, ...flags];
  const child = spawn(process.env.BINARY || "target/release/icd", args, {
    cwd: ROOT,
    env: { RUST_LOG: "warn", ...process.env },
    stdio: ["ignore", "pipe", "inherit"],
  });
  await once(child, "spawn");
  const stop = () => child.kill("SIGKILL");
  const { value: line } = await createInterface(child.stdout)[Symbol.asyncIterator]().next();
  if (line?.startsWith(BANNER)) return { url: `${line.slice(BANNER.length)}/`, stop };
  stop();
  throw new Error(`The server did not start; see its stderr (stdout began ${JSON.stringify(line)})`);
}
