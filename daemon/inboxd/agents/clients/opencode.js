// inboxd's plugin for OpenCode. opencode.py puts `launch` before it, and ../calls.py
// describes the calls. Only the refusal of a tool may throw, since anything else would fail the
// user's prompt.
import fs from "node:fs"
import net from "node:net"

const PATIENCE_MS = 5000
const SCREEN_STARTS_MS = 3000 // OpenCode does not show a session that is selected sooner
const SCREEN_ANSWERS_MS = 2000
const RECONNECT_MS = 500
const TOAST_MS = 10000
const WAKE_LASTS_MS = 7000 // the host sends another after 10 s

const quietly = (work) => (...args) => work(...args).catch(() => {})
const sleep = (ms) => new Promise((go) => setTimeout(go, Math.max(0, ms)))

// The screen runs in another thread, where opencode_screen.js answers with its route.
async function askTheScreen() {
  const channel = new BroadcastChannel("inboxd-screen")
  const answer = new Promise((resolve) => (channel.onmessage = ({ data }) => resolve(data)))
  channel.postMessage("?")
  return Promise.race([answer, sleep(SCREEN_ANSWERS_MS)]).finally(() => channel.close())
}

function connect(input, onAnswer) {
  const path = `${launch.sessions}/${process.pid}/socket`
  const socket = net.connect(path).setEncoding("utf8").on("error", () => {})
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

// Under `inboxd init` every OpenCode loads this, and `launch` has the projects that it is for.
function hooksOfAProject(places) {
  const isInside = (top) => places.some((each) => `${each}/`.startsWith(`${top}/`))
  if (!launch.projects.some(isInside) || process.env.INBOXD_RECEIPT) return
  const folder = `${launch.sessions}/${process.pid}`
  fs.mkdirSync(launch.sessions, { recursive: true, mode: 0o700 })
  fs.writeFileSync(`${folder}.start`, `${process.pid}\0\0{"hook_event_name":"SessionStart"}\0`)
  const { name, command } = launch.server
  return {
    config: async (config) => void ((config.mcp ??= {})[name] = { type: "local", command }),
    "shell.env": async (_, { env }) => void (env.INBOXD_SESSION = `${process.pid}`),
  }
}

export const Inboxd = async ({ client, project, directory }) => {
  const places = [project.worktree, directory]
  const more = launch.projects ? await quietly(async () => hooksOfAProject(places))() : {}
  if (!more) return {}
  const startedAt = Date.now()
  let current // the session, agent and model of the latest prompt
  let running // the id of that session, while its turn runs
  let keptWake
  let isRefused = false // by the model's API, which has not answered since
  let isCutShort = false // the latest turn was
  const prompts = [] // those that the model has not yet answered, oldest first
  const refusals = [] // those of tools, likewise
  const answered = new Map() // for each message of the model's, the prompt that it answers

  const select = (sessionID) =>
    client.tui.publish({ body: { type: "tui.session.select", properties: { sessionID } } })

  async function newSession() {
    const sessionID = (await client.session.create({ body: {} })).data.id
    await select(sessionID)
    return sessionID
  }

  // The session in front of the user, or nothing if the mail has to wait.
  async function sessionToWake() {
    if (launch.isHeadless) return current?.sessionID
    await sleep(startedAt + SCREEN_STARTS_MS - Date.now())
    const route = launch.projects ? undefined : await askTheScreen()
    if (!route) {
      // We cannot learn what is shown, so we show the session that we wake.
      if (current) await select(current.sessionID)
      return current?.sessionID ?? (launch.resumes ? undefined : newSession())
    }
    if (route.name === "home") return newSession()
    let id = route.name === "session" ? route.params.sessionID : undefined
    for (let parent = id; parent; ) {
      id = parent // a subagent's page belongs to the conversation that started it
      const { data } = await client.session.get({ path: { id } })
      if (!data) return // while OpenCode resumes a session, its route names a placeholder
      parent = data.parentID
    }
    return id
  }

  async function awaitSessionToWake() {
    const deadline = Date.now() + WAKE_LASTS_MS
    for (;;) {
      const id = await sessionToWake()
      if (id || launch.isHeadless || Date.now() > deadline) return id
      await sleep(250)
    }
  }

  // A wake that names no agent and model runs as the default agent, which may be allowed more.
  async function agentAndModel(id) {
    if (current?.sessionID === id) return current
    const messages = (await client.session.messages({ path: { id } })).data
    const last = messages.findLast((each) => each.info.role === "user")?.info
    if (current) return last ?? current
    const [providerID, ...rest] = launch.model?.split("/") ?? []
    const model = providerID ? { providerID, modelID: rest.join("/") } : last?.model
    return { agent: launch.agent ?? last?.agent, model }
  }

  // A prompt cannot be taken back, so in mid-turn the wake is kept for the turn's next pause.
  async function wake(text, { isAtPause } = {}) {
    const id = await (isAtPause ? sessionToWake() : awaitSessionToWake())
    if (!id) return
    const { agent, model } = await agentAndModel(id)
    const body = { agent, model, parts: [{ type: "text", text }] }
    if (id !== running) await client.session.promptAsync({ path: { id }, body })
    else if (!isAtPause) keptWake = text
    else await client.session.prompt({ path: { id }, body: { ...body, noReply: true } })
  }

  async function onPause({ sessionID }) {
    const text = keptWake
    if (!text || sessionID !== current?.sessionID) return
    keptWake = undefined
    await wake(text, { isAtPause: true })
  }

  let monitor
  function listen() {
    monitor ??= connect({ hook_event_name: "Monitor" }, quietly(wake))
      .unref()
      .on("close", () => {
        monitor = undefined // the host starts after we do
        setTimeout(listen, RECONNECT_MS).unref()
      })
  }
  if (!launch.promptsItself) listen()

  // Shows the answer's lines to the person, and returns what it has for the model.
  async function ask(name, input) {
    const { hookSpecificOutput, systemMessage } = JSON.parse((await call(name, input)) ?? "{}")
    if (systemMessage && !launch.isHeadless) {
      const body = { message: systemMessage, variant: "info", duration: TOAST_MS }
      quietly(() => client.tui.showToast({ body }))()
    }
    return hookSpecificOutput
  }

  async function refusalOf({ tool, sessionID }) {
    if (sessionID !== current?.sessionID) return
    const text = (await ask("BeforeTool", { tool_name: tool }))?.permissionDecisionReason
    if (text) refusals.push(text)
    return text
  }

  async function beforeTool(input) {
    const text = await quietly(refusalOf)(input)
    if (text) throw new Error(text)
  }

  async function onPrompt({ sessionID }, { message, parts }) {
    const session = (await client.session.get({ path: { id: sessionID } })).data
    if (session.parentID) return // a subagent's prompt gets no mail
    current = { sessionID, agent: message.agent, model: message.model }
    running = sessionID
    isCutShort = false
    const prompt = parts.map((part) => part.text ?? "").join("\n")
    const text = (await ask("Prompt", { prompt, session_id: sessionID }))?.additionalContext
    prompts.push({ id: message.id, text })
    if (text) {
      const id = `${parts.at(-1).id}m` // parts are put in the order of their ids
      parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true })
    }
    listen()
  }

  async function onEvent({ event: { type, properties } }) {
    const { info, part, sessionID, error, status } = properties
    const [, dialog] = type.match(/^(?:permission|question)\.(asked|replied|rejected)$/) ?? []
    if (dialog) {
      const id = properties.requestID ?? properties.id // a subagent's dialog stops the work too
      await call("Dialog", { is_open: dialog === "asked", agent_id: id })
    }
    if ((sessionID ?? (info ?? part)?.sessionID) !== current?.sessionID) return
    if (type === "message.updated" && info.role === "assistant") {
      answered.set(info.id, info.parentID)
    } else if (type === "message.part.updated" && part.type === "step-start") {
      const last = prompts.findIndex((each) => each.id === answered.get(part.messageID))
      const had = prompts.splice(0, last + 1).map((each) => each.text ?? "")
      const text = [...had, ...refusals.splice(0)].join("")
      if (text || isRefused) await call("Receipt", { text })
      isRefused = false
    } else if (type === "session.status" && status.type === "retry") {
      isRefused = true
      await call("Retry")
    } else if (type === "session.error") {
      isCutShort = true
      if (error?.name === "MessageAbortedError") return
      isRefused = true
      await call("Refusal")
    } else if (type === "session.idle") {
      answered.clear()
      refusals.length = 0
      running = undefined
      await call("Idle", { is_cut_short: isCutShort })
      await onPause(current)
    }
  }

  return {
    ...more,
    "chat.message": quietly(onPrompt),
    "tool.execute.before": beforeTool,
    "tool.execute.after": quietly(onPause),
    "experimental.text.complete": quietly(onPause),
    event: quietly(onEvent),
  }
}
