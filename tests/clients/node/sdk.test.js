// ../test_node.py starts a server with a tiny random model and runs this file.

import assert from "node:assert/strict";
import test from "node:test";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const { SERVER_URL, SERVER_KEY, SERVER_MODEL } = process.env;
assert.ok(SERVER_URL, "run this through test_node.py");
const client = new OpenAI({ baseURL: `${SERVER_URL}/v1`, apiKey: SERVER_KEY, maxRetries: 0, timeout: 60_000 });
const chat = client.chat.completions;

const messages = [{ role: "user", content: "What is the weather in Paris?" }];
const greedy = { model: SERVER_MODEL, messages, temperature: 0, max_completion_tokens: 24 };
const roomy = { ...greedy, max_completion_tokens: 150 };
// Few values, so that even random weights finish the object.
const Weather = z.strictObject({ city: z.enum(["Paris", "東京"]), celsius: z.boolean() });
const textOf = (answer) => answer.choices[0].message.content;

test("an answer, with contrast fields", async () => {
  const answer = await chat.create({ ...greedy, contrast_alpha: 0.25, contrast_beta: 1.5 });
  assert.ok(textOf(answer));
  assert.equal(answer.choices[0].finish_reason, "length");
  assert.equal(answer.usage.completion_tokens, 24);
  assert.deepEqual([answer.contrast.alpha, answer.contrast.beta], [0.25, 1.5]);
});

test("a stream equals the whole answer", async () => {
  const whole = await chat.create(greedy);
  const chunks = [];
  for await (const chunk of await chat.create({ ...greedy, stream: true, stream_options: { include_usage: true } })) {
    chunks.push(chunk);
  }
  assert.equal(chunks.pop().usage.total_tokens, whole.usage.total_tokens);
  assert.equal(chunks.map((chunk) => chunk.choices[0].delta.content ?? "").join(""), textOf(whole));
});

test("the stream helper rebuilds every choice", async () => {
  const request = { ...greedy, n: 2, temperature: 1, seed: 7, logprobs: true };
  const summary = ({ choices }) => choices.map((c) => [c.message.content, c.finish_reason, c.logprobs.content]);
  const final = await chat.stream(request).finalChatCompletion();
  assert.equal(final.choices.length, 2);
  assert.deepEqual(summary(final), summary(await chat.create(request)));
});

test("parse follows a zod schema", async () => {
  const answer = await chat.parse({ ...roomy, response_format: zodResponseFormat(Weather, "weather") });
  assert.deepEqual(answer.choices[0].message.parsed, Weather.parse(JSON.parse(textOf(answer))));
});

const ways = {
  whole: (request) => chat.create(request),
  streamed: (request) => chat.stream(request).finalChatCompletion(),
};
for (const [way, ask] of Object.entries(ways)) {
  test(`a tool round trip, ${way}`, async () => {
    const tools = [zodFunction({ name: "weather", parameters: Weather })];
    const [{ message, finish_reason }] = (await ask({ ...roomy, tools, tool_choice: "required" })).choices;
    const [call] = message.tool_calls;
    assert.deepEqual([finish_reason, call.function.name], ["tool_calls", "weather"]);
    Weather.parse(JSON.parse(call.function.arguments));

    const read = async (content) => {
      const history = [...messages, message, { role: "tool", tool_call_id: call.id, content }];
      return (await chat.create({ ...greedy, tools, messages: history })).usage.prompt_tokens;
    };
    assert.ok((await read("It rains, and it will rain all week.")) > (await read("Sun.")), "the result is read");
  });
}

test("failures raise the SDK's classes", async () => {
  await assert.rejects(client.withOptions({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
  await assert.rejects(chat.create({ ...greedy, model: "gpt-4o" }), OpenAI.NotFoundError);
  await assert.rejects(chat.create({ ...greedy, temperature: 3, stream: true }), { status: 400, param: "temperature" });
});
