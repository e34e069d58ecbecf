// pi's extension, which turns its events into calls like hooks'. pi loads it afresh, with a new
// MCP server, for each conversation.
import { idsIn, isInside, quietly, Seat, Unproved, until } from "./seat.js"
import settings from "./settings.js"

const HOST_STARTS_MS = 8000

// Every pi loads the extension of `inboxd init`. What inboxd has started is a member already.
const serves = ({ cwd, mode }) =>
  !settings.projects ||
  (mode === "tui" && !process.env.INBOXD_RECEIPT && isInside(cwd, settings.projects))

export default function (pi) {
  const unproved = new Unproved()
  let seat, session, joining, primer, answer
  let isRefused = false

  const about = () => ({
    session_id: session.sessionManager.getSessionId(),
    session_title: pi.getSessionName(),
    cwd: session.cwd,
  })
  const message = (content, display = false) => ({ customType: "inboxd", content, display })
  const added = ({ entries }, text) => [...entries, { type: "custom_message", ...message(text) }]
  const on = (name, handle) => pi.on(name, quietly(async (event) => seat && handle(event)))

  // Returns what is to go to the model.
  async function tell(name, input) {
    const { text, systemMessage } = (await seat.ask(name, { ...about(), ...input })) ?? {}
    if (systemMessage) session.ui.notify(systemMessage, "info")
    if (text) unproved.add(text)
    return text
  }

  async function withPrimer(text) {
    const both = [(await primer)?.text, text].filter(Boolean).join("\n\n")
    primer = undefined
    return both
  }

  pi.on("session_start", ({ reason }, context) => {
    if (!serves((session = context))) return
    pi.registerMcpServer(settings.serverName, { ...settings.server, exposure: "direct" })
    seat = new Seat(settings.sessions, process.pid, {
      terms: { only_when_idle: true },
      start: () => ({ ...about(), source: reason === "new" ? "clear" : reason }),
      onWake(line) {
        if (session.isIdle()) pi.sendMessage(message(line, true), { triggerTurn: true })
      },
    })
    joining = until(() => seat.isJoined, HOST_STARTS_MS)
  })
  on("session_shutdown", () => seat.close())
  on("session_info_changed", () => void (primer = seat.start()))
  on("session_compact", () => void (primer = seat.start({ source: "compact" })))

  on("before_agent_start", async (event) => {
    await joining
    const prompt = event.prompt ?? event.message.content
    const text = await withPrimer(await tell("Prompt", { prompt }))
    return text ? { message: message(text) } : undefined
  })
  on("tool_call", async ({ toolName }) => {
    const reason = await tell("BeforeTool", { tool_name: toolName })
    return reason ? { block: true, reason } : undefined
  })
  on("tool_execution_end", ({ toolName, result }) => {
    if (toolName === `${settings.toolPrefix}ask`) idsIn(result).forEach((id) => unproved.add(id))
  })
  on("turn_end", async (event) => {
    answer = event.message
    if (event.outcome !== "completed" || !event.toolResults.length) return
    const text = await withPrimer(await tell("AfterTools"))
    return text ? { entries: added(event, text) } : undefined
  })
  on("agent_before_settle", async (event) => {
    isRefused = answer?.stopReason === "error"
    if (isRefused) return void (await tell("Refusal"))
    const words = answer?.content.map((each) => each.text ?? "").join("")
    const text = await tell("Stop", { last_assistant_message: words })
    return text ? { entries: added(event, text), continue: true } : undefined
  })
  on("agent_settled", async ({ aborted }) => {
    if (aborted) await tell("Idle", { is_cut_short: true })
  })

  on("context", ({ messages }) => unproved.onRequest(messages))
  on("message_update", async () => {
    const text = unproved.takeProved(Infinity)
    if (text || isRefused) await tell("Proof", { text })
    isRefused = false
  })
  on("after_provider_response", async ({ status }) => {
    if (status < 400) return
    isRefused = true
    await tell("Retry")
  })
  on("ui_prompt_start", ({ title }) => void tell("Dialog", { is_open: true, tool_name: title }))
  on("ui_prompt_end", () => void tell("Dialog", { is_open: false }))
}
