// What every agent's plugin shares: its end of a seat's socket, which agents/calls.py describes,
// and the proof that a model has had its mail. It knows no agent. base.py copies it beside each plugin.
import fs from "node:fs"
import net from "node:net"
import path from "node:path"

const PATIENCE_MS = 5000
const RECONNECT_MS = 250

const encode = (name, input) =>
  `${process.pid}\0\0${JSON.stringify({ hook_event_name: name, ...input })}\0`

function decode(json) {
  const { hookSpecificOutput: output, ...rest } = JSON.parse(json)
  const text = output?.additionalContext ?? output?.permissionDecisionReason ?? rest.reason
  return { text, decision: output?.decision, ...rest }
}

export class Seat {
  isJoined = false
  #hasEverJoined = false
  #isClosed = false
  #lastCall = Promise.resolve()
  #folder
  #agent
  #monitor

  // `agent.start()`, if the host needs it, gives the input of a SessionStart. `agent.onJoin()` runs
  // each time that the host takes us on, and `agent.onWake(line)` when the host wants a turn to start.
  // `agent.terms` go with the call that stays open for wakes.
  constructor(sessions, key, agent) {
    this.#folder = `${sessions}/${key}`
    this.#agent = agent
    this.#knock()
    this.#listen()
  }

  // The host opens the socket only once it has found this file.
  #knock() {
    if (this.#isClosed || !this.#agent.start) return
    try {
      const start = encode("SessionStart", this.#agent.start())
      fs.mkdirSync(path.dirname(this.#folder), { recursive: true, mode: 0o700 })
      fs.writeFileSync(`${this.#folder}.new`, start, { mode: 0o600 })
      fs.renameSync(`${this.#folder}.new`, `${this.#folder}.start`)
    } catch {} // the host reports a session that has not joined
  }

  #connect(name, input, onAnswer) {
    const socket = net.connect(`${this.#folder}/socket`).setEncoding("utf8").on("error", () => {})
    let pending = ""
    socket.write(encode(name, input))
    return socket.on("data", (chunk) => {
      const answers = (pending + chunk).split("\0")
      pending = answers.pop()
      answers.forEach(onAnswer)
    })
  }

  #listen() {
    if (this.#isClosed) return
    this.#monitor = this.#connect("Monitor", this.#agent.terms, (line) => {
      if (line) return this.#agent.onWake(line)
      this.isJoined = this.#hasEverJoined = true
      fs.rmSync(`${this.#folder}.start`, { force: true })
      this.#agent.onJoin?.()
    })
    this.#monitor.unref().on("close", () => {
      this.isJoined = false
      if (this.#hasEverJoined) this.#knock() // for the host that comes next
      setTimeout(() => this.#listen(), RECONNECT_MS).unref()
    })
  }

  // Returns `{text, systemMessage}`, for the model and for the person, or nothing if the host
  // cannot be reached. Calls arrive in their order. Mail that `accepts` turns down waits on.
  ask(name, input = {}, accepts = () => true) {
    const call = (resolve) => {
      if (!this.isJoined) return resolve()
      let answer = {}
      const socket = this.#connect(name, input, async (text) => {
        answer = decode(text)
        if (await accepts(answer)) socket.write("!")
        else socket.end()
      })
      socket.setTimeout(PATIENCE_MS, () => socket.destroy(new Error("no answer")))
      socket.on("close", (hasFailed) => resolve(hasFailed ? undefined : answer))
    }
    return (this.#lastCall = this.#lastCall.then(() => new Promise(call)))
  }

  // Tells of a dialog that has opened. `onDecision({behavior})` runs if its approver
  // answers first. Returns a function to call when the dialog has closed.
  openDialog(id, input, onDecision) {
    const dialog = { agent_id: id, is_open: true, waits: Boolean(onDecision), ...input }
    const opened = this.#lastCall.then(() => {
      const socket = this.#connect("Dialog", dialog, (text) => {
        if (text) socket.end("!", () => onDecision(decode(text).decision))
      })
      return socket.unref()
    })
    return async () => {
      ;(await opened).end()
      await this.ask("Dialog", { agent_id: id, is_open: false })
    }
  }

  // Tells the host which conversation this now is. The answer has the primer.
  async start(input) {
    if (!this.isJoined) this.#knock()
    return this.ask("SessionStart", { ...this.#agent.start(), ...input })
  }

  close() {
    this.#isClosed = true
    this.#monitor.destroy()
    fs.rmSync(`${this.#folder}.start`, { force: true })
  }
}

// The texts that one conversation has been given, until the model answers a request that has them.
export class Unproved {
  #texts = []
  #asked = []
  #askedAt = 0

  add(text) {
    this.#texts.push(text)
  }

  onRequest(messages) {
    const request = this.#texts.length ? JSON.stringify(messages) : ""
    this.#asked = this.#texts.filter((text) => request.includes(text.trimEnd().split("\n").at(-1)))
    this.#askedAt = Date.now()
  }

  // Events reach us late, so an answer may be to the request before.
  takeProved(answeredAt) {
    const proved = answeredAt > this.#askedAt ? this.#asked.splice(0) : []
    this.#texts = this.#texts.filter((text) => !proved.includes(text))
    return proved.join("")
  }
}

// The host marks the answer to an `ask` read when a proof has the answer's id.
export const idsIn = (result) => JSON.stringify(result).match(/\b[0-9a-f]{12}\b/g) ?? []

export const isInside = (folder, tops) => tops.some((top) => `${folder}/`.startsWith(`${top}/`))

// A hook that throws would fail the person's prompt.
export const quietly = (work) => (...args) => work(...args).catch(() => {})

export async function until(condition, ms) {
  const deadline = Date.now() + ms
  while (!(await condition()) && Date.now() < deadline) {
    await new Promise((resolve) => setTimeout(resolve, 50))
  }
}
