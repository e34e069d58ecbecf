// OpenCode 1, whose server runs in its terminal's process, in another thread than the screen.
import { answerIdsIn, isOfALaunch, quietly, servesFolder, servesTerminal, until } from "./common.js"
import { Screen } from "./screens.js"
import settings from "./settings.js"
import { Terminal } from "./terminal.js"

const NAVIGATES_MS = 8000 // the screen goes to a new session only after its first prompt is sent

export async function server({ client, project, directory }) {
  if (!servesFolder(project.worktree, directory) || !servesTerminal()) return {}
  const turns = new Map()
  let isRefused = false // by the model's API, which has not answered since
  let isCutShort = false // the latest turn was
  const prompts = [] // those that the model has not yet answered, oldest first
  const results = [] // likewise, of the tools that we refused and of `ask`
  const answered = new Map() // for each message of the model's, the prompt that it answers

  const newSession = async () => (await client.session.create({ body: {} })).data.id

  async function deliver(id, line, mail, view) {
    const { agent, model: { variant, ...model } = {} } = turns.get(id)
    const parts = [{ type: "text", text: line, metadata: { isMail: true } }]
    if (mail) parts.push({ type: "text", text: mail, synthetic: true })
    const body = { agent, model: model.modelID && model, variant, parts, noReply: !view }
    const request = { path: { id }, body, throwOnError: true }
    await (view ? client.session.promptAsync(request) : client.session.prompt(request))
  }

  const terminal = new Terminal(process.pid, { directory, turns, newSession, deliver })
  const channel = new BroadcastChannel(settings.id)
  const send = (order) => channel.postMessage({ order })
  const screen = new Screen(process.pid, send, async ({ session }) => {
    terminal.screen = screen
    if (session !== undefined) await terminal.follow(session)
  })
  // The screen is silent until our first order, and either of us may be the first to start.
  channel.onmessage = ({ data: { post, hello } }) => {
    if (hello) screen.look()
    if (post) screen.onPost(post)
  }
  screen.look()

  async function onPrompt({ sessionID }, { message, parts }) {
    const texts = () => parts.map((part) => part.text ?? "").join("\n")
    turns.set(sessionID, { agent: message.agent, model: message.model })
    if (!parts[0]?.metadata?.isMail) {
      const { parentID } = (await client.session.get({ path: { id: sessionID } })).data
      if (parentID) return // a subagent's prompt gets no mail
      // Between the home screen and the new session, the screen names neither.
      const showsOne = async () => Boolean((await screen.look())?.session)
      await (terminal.screen ? until(showsOne, NAVIGATES_MS) : terminal.follow(sessionID))
      if (sessionID !== terminal.session) return
      if (settings.isOneShot) await client.mcp.status() // starts the host, which is an MCP server
      const text = await terminal.onPrompt(texts(), message.agent)
      const id = `${parts.at(-1).id}m` // parts are put in the order of their ids
      const part = { id, sessionID, messageID: message.id, type: "text", text, synthetic: true }
      if (text) parts.push(part)
    }
    isCutShort = false
    prompts.push({ id: message.id, text: texts() })
  }

  async function beforeTool({ tool, sessionID }) {
    const text = sessionID === terminal.session && (await terminal.refusalOf(tool))
    if (!text) return
    results.push(text)
    throw new Error(text)
  }

  async function onPause({ sessionID }) {
    if (sessionID === terminal.session) await terminal.onPause()
  }

  async function afterTool(call, result) {
    if (call.sessionID === terminal.session) results.push(...answerIdsIn(call.tool, result))
    await onPause(call)
  }

  // A subagent's dialog stops the work too.
  function onDialog(type, { id, requestID, sessionID, permission, patterns, metadata, questions }) {
    const reply = (response) =>
      client.postSessionIdPermissionsPermissionId({
        path: { id: sessionID, permissionID: id },
        body: { response },
      })
    if (!type.endsWith(".asked")) terminal.closeDialog(requestID)
    else if (questions) terminal.openDialog(id, "question", { questions })
    else terminal.openDialog(id, permission, { patterns, ...metadata }, reply)
  }

  async function onEvent({ event: { type, properties } }) {
    const { info, part, error, status } = properties
    const sessionID = properties.sessionID ?? (info ?? part)?.sessionID
    if (/^(permission|question)\./.test(type)) onDialog(type, properties)
    const hasFailed = type === "session.error" && error?.name !== "MessageAbortedError"
    if (type === "session.idle" || hasFailed) turns.delete(sessionID)
    if (sessionID !== terminal.session) return
    if (type === "message.updated" && info.role === "assistant") {
      answered.set(info.id, info.parentID)
      // A turn changes its mode with no prompt, when the person approves a plan.
      const turn = turns.get(sessionID)
      if (turn && !info.summary && !info.time.completed) turn.agent = info.agent
    } else if (type === "message.part.updated" && part.type === "step-start") {
      const last = prompts.findIndex((each) => each.id === answered.get(part.messageID))
      const had = prompts.splice(0, last + 1).map((each) => each.text)
      const text = [...had, ...results.splice(0)].join("")
      if (text || isRefused) terminal.tell("Proof", { text })
      isRefused = false
    } else if (type === "session.status" && status.type === "retry") {
      isRefused = true
      terminal.tell("Retry")
    } else if (type === "session.error") {
      isCutShort = true
      if (!hasFailed) return
      isRefused = true
      terminal.tell("Refusal")
    } else if (type === "session.compacted") {
      terminal.prime("compact")
    } else if (type === "session.idle") {
      answered.clear()
      results.length = 0
      await terminal.onIdle({ isCutShort })
    }
  }

  const mcp = { type: "local", ...settings.server }
  return {
    config: async (config) => void ((config.mcp ??= {})[settings.serverName] = mcp),
    "shell.env": async (_, { env }) => {
      if (!isOfALaunch) env.INBOXD_SESSION = `${process.pid}`
    },
    "chat.message": quietly(onPrompt),
    "tool.execute.before": beforeTool,
    "tool.execute.after": afterTool,
    "experimental.text.complete": async (call, { text }) => {
      if (call.sessionID === terminal.session) terminal.lastWords = text
      await onPause(call)
    },
    event: quietly(onEvent),
    async dispose() {
      channel.close()
      terminal.close()
    },
  }
}
