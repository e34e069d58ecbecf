// inboxd's plugin for OpenCode. opencode.py puts `launch` before it, and ../calls.py
// describes the calls. Nothing here may throw, since that would fail the user's prompt.
import net from "node:net"

const PATIENCE_MS = 5000
const SCREEN_STARTS_MS = 3000 // OpenCode does not show a session that is selected sooner

const quietly = (work) => (...args) => work(...args).catch(() => {})

function connect(input, onAnswer) {
  const socket = net.connect(launch.socket).setEncoding("utf8").on("error", () => {})
  let pending = ""
  socket.write(`${process.pid}\0\0${JSON.stringify(input)}\0`)
  return socket.on("data", (chunk) => {
    const answers = (pending + chunk).split("\0")
    pending = answers.pop()
    for (const answer of answers.filter(Boolean)) {
      onAnswer(answer)
      socket.write("!")
    }
  })
}

function call(hook_event_name, input) {
  return new Promise((resolve) => {
    const socket = connect({ hook_event_name, ...input }, resolve)
    socket.setTimeout(PATIENCE_MS, () => socket.destroy()).on("close", () => resolve())
  })
}

export const Inboxd = async ({ client }) => {
  const startedAt = Date.now()
  let current = launch.session && { sessionID: launch.session } // a prompt adds agent and model
  const prompts = [] // those that the model has not yet answered, oldest first
  const answered = new Map() // for each message of the model's, the prompt that it answers

  async function firstSession() {
    if (launch.continues) {
      const sessions = (await client.session.list()).data.filter((each) => !each.parentID)
      const latest = sessions.sort((a, b) => b.time.updated - a.time.updated)[0]
      if (latest) return latest.id
    }
    await new Promise((go) => setTimeout(go, startedAt + SCREEN_STARTS_MS - Date.now()))
    if (current) return current.sessionID
    const sessionID = (await client.session.create({ body: {} })).data.id
    await client.tui.publish({ body: { type: "tui.session.select", properties: { sessionID } } })
    return sessionID
  }

  // A wake that names no agent and model runs as the default agent, which may be allowed more.
  async function agentAndModel(id) {
    if (current?.agent) return current
    const messages = (await client.session.messages({ path: { id } })).data
    const last = messages.findLast((each) => each.info.role === "user")?.info
    const [providerID, ...rest] = launch.model?.split("/") ?? []
    const model = providerID ? { providerID, modelID: rest.join("/") } : last?.model
    return { agent: launch.agent ?? last?.agent, model }
  }

  async function wake(text) {
    const id = current?.sessionID ?? (await firstSession())
    const { agent, model } = await agentAndModel(id)
    const body = { agent, model, parts: [{ type: "text", text }] }
    await client.session.promptAsync({ path: { id }, body })
  }

  let monitor
  const listen = () => (monitor ??= connect({ hook_event_name: "Monitor" }, quietly(wake)).unref())
  if (!launch.promptsItself) listen()

  async function onPrompt({ sessionID }, { message, parts }) {
    const session = (await client.session.get({ path: { id: sessionID } })).data
    if (session.parentID) return // a subagent's prompt gets no mail
    current = { sessionID, agent: message.agent, model: message.model }
    const prompt = parts.map((part) => part.text ?? "").join("\n")
    const answer = await call("Prompt", { prompt })
    const text = answer && JSON.parse(answer).hookSpecificOutput.additionalContext
    prompts.push({ id: message.id, text })
    if (text) {
      const id = `${parts.at(-1).id}m` // parts are put in the order of their ids
      parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true })
    }
    listen()
  }

  async function onEvent({ event: { type, properties: { info, part, sessionID } } }) {
    if ((sessionID ?? (info ?? part)?.sessionID) !== current?.sessionID) return
    if (type === "message.updated" && info.role === "assistant") {
      answered.set(info.id, info.parentID)
    } else if (type === "message.part.updated" && part.type === "step-start") {
      const last = prompts.findIndex((each) => each.id === answered.get(part.messageID))
      const text = prompts.splice(0, last + 1).map((each) => each.text ?? "").join("")
      if (text) await call("Receipt", { text })
    } else if (type === "session.idle") {
      answered.clear()
      await call("Idle")
    }
  }

  return { "chat.message": quietly(onPrompt), event: quietly(onEvent) }
}
