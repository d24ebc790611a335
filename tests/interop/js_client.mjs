// @a2a-js/sdk as a client. Run it where the SDK is installed, with an agent's URL, a binding and a message.
// It says hello, streams the message, approves what that asks for, and prints what it saw as JSON.

import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";

const require = createRequire(`${process.cwd()}/`);
const { GetTaskRequest, SendMessageRequest, StreamResponse, Task } = require("@a2a-js/sdk");
const { ClientFactory, ClientFactoryOptions } = require("@a2a-js/sdk/client");

const [url, binding, text] = process.argv.slice(2);
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [binding] });
const client = await new ClientFactory(options).createFromUrl(url);
const asAlice = { serviceParameters: { "X-Participant-Id": "alice" } };

function request(part, taskId) {
  const message = { messageId: randomUUID(), role: "ROLE_USER", parts: [part], taskId };
  return SendMessageRequest.fromJSON({ message });
}

const hello = Task.toJSON(await client.sendMessage(request({ text: "hello" }), asAlice));

const events = [];
for await (const event of client.sendMessageStream(request({ text }), asAlice)) {
  events.push(StreamResponse.toJSON(event));
}
const { taskId, status } = events.at(-1).statusUpdate;
const { request_id } = status.message.parts.find((part) => part.data).data;
await client.sendMessage(request({ data: { request_id, approved: true } }, taskId), asAlice);
const approved = Task.toJSON(await client.getTask(GetTaskRequest.fromJSON({ id: taskId }), asAlice));

console.log(JSON.stringify({ binding: client.transport.protocolName, hello, asked: status, approved }));
