// One AG-UI thread. Each line of stdin is {"say": text} or {"resume": payload}, and gets a line of JSON back.
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(`${process.cwd()}/`)("@ag-ui/client");
const agent = new HttpAgent({ url: process.argv[2] });

for await (const line of createInterface({ input: process.stdin })) {
  const { say, resume: payload } = JSON.parse(line);
  if (say) agent.addMessage({ id: randomUUID(), role: "user", content: say });
  const resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload }));
  const seen = await agent.runAgent(payload ? { resume } : {}).catch((error) => ({ error: String(error) }));
  console.log(JSON.stringify({ ...seen, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
