// One terminal's mail, in either version of OpenCode: which conversation gets it, and when.
//
// Mail goes only to the conversation on the screen, and runs only in the mode on the screen.
// OpenCode calls a mode, such as Build or Plan, an agent.
import { quietly, until } from "./common.js"
import { Seat } from "./seat.js"
import settings from "./settings.js"

const RETRY_MS = 500
const HOST_STARTS_MS = 8000
const END_THE_TURN =
  "inboxd: this call was not run, since you have urgent mail. End your turn, and it will follow."

export class Terminal {
  session = "" // the conversation that the member is; empty on the home screen
  screen // a one-shot run has none, and nor has a terminal that did not load tui.js
  lastWords // of the turn that is running
  #opencode
  #seat
  #primer // for the next text that this conversation is given
  #wake // the host's line, until we can act on it
  #isWaking = false
  #isBusy = false // as the host was last told
  #hasWaitedForHost = false
  #retry
  #dialogs = new Map() // by id, the function that closes each

  // `opencode` has what the versions do differently: `newSession(view)` and
  // `deliver(session, line, mail, view)`. Its `turns` has each conversation whose turn is running.
  constructor(key, opencode) {
    const { directory: cwd, isAttended: is_attended } = (this.#opencode = opencode)
    this.#seat = new Seat(settings.sessions, key, {
      start: () => ({ session_id: this.session, cwd, is_attended }),
      terms: { holds_the_seat: true },
      onJoin: () => this.#introduce(),
      onWake: (line) => {
        this.#wake = line
        this.#tryToWake()
      },
    })
    this.#retry = setInterval(this.#tryToWake, RETRY_MS).unref()
  }

  close() {
    this.#wake = undefined
    clearInterval(this.#retry)
    this.#seat.close()
  }

  get #turn() {
    return this.#opencode.turns.get(this.session)
  }

  // Shows the answer's lines to the person, and returns the answer.
  async tell(name, input, accepts) {
    const answer = await this.#seat.ask(name, { session_id: this.session, ...input }, accepts)
    if (answer?.systemMessage) this.screen?.toast(answer.systemMessage)
    return answer
  }

  // `reply(decision)` answers a permission dialog. A question has none.
  openDialog(id, tool_name, tool_input, reply) {
    const onDecision = async ({ behavior }) => reply(behavior === "allow" ? "once" : "reject")
    const input = { session_id: this.session, tool_name, tool_input }
    this.#dialogs.set(id, this.#seat.openDialog(id, input, reply && quietly(onDecision)))
  }

  closeDialog(id) {
    this.#dialogs.get(id)?.()
    this.#dialogs.delete(id)
  }

  prime(source) {
    return (this.#primer = this.#seat.start({ source }))
  }

  async #introduce(source) {
    const primed = this.prime(source)
    this.#isBusy = false
    if (this.#turn) this.onTurn()
    await primed
  }

  async follow(session) {
    if (session === this.session) return
    if (this.#isBusy) this.tell("Idle", { is_cut_short: true })
    this.session = session
    await this.#introduce(session ? "resume" : "clear")
  }

  // A turn can run with no prompt that the host has heard of, as when a background job ends.
  onTurn() {
    if (!this.#isBusy) this.tell("Busy", {}, () => false)
    this.#isBusy = true
  }

  async onIdle({ isCutShort }) {
    this.#isBusy = false
    for (const id of this.#dialogs.keys()) this.closeDialog(id)
    const last_assistant_message = this.lastWords
    this.lastWords = undefined
    await this.tell("Idle", { is_cut_short: isCutShort, last_assistant_message })
  }

  // Returns what is to go to the model with the person's prompt. That has the mode which the
  // person saw, unless it is a slash command with a mode of its own.
  async onPrompt(prompt, agent) {
    if (!this.#hasWaitedForHost && (this.screen || settings.isOneShot)) {
      await until(() => this.#seat.isJoined, HOST_STARTS_MS)
      this.#hasWaitedForHost = true
    }
    const shown = (await this.screen?.look())?.agent
    return shown && shown !== agent ? this.onTurn() : this.#textWith(prompt)
  }

  // Returns nothing if the prompt is a wake whose mail has been dealt with, or if the host is gone.
  async #textWith(prompt) {
    this.#isBusy = true
    const answer = await this.tell("Prompt", { prompt })
    if (!answer || answer.is_void) return
    const primer = this.#primer
    this.#primer = undefined
    return [(await primer)?.text, answer.text].filter(Boolean).join("\n\n")
  }

  // Returns the reason, if the tool must not run. Urgent mail stops a turn in any mode.
  async refusalOf(tool) {
    let isInMode = true
    const accepts = async ({ text }) => !text || (isInMode = await this.#isTurnInModeOnScreen())
    const text = (await this.tell("BeforeTool", { tool_name: tool }, accepts))?.text
    return text && (isInMode ? text : END_THE_TURN)
  }

  async #isTurnInModeOnScreen() {
    if (settings.isOneShot) return true
    const view = await this.screen?.look()
    return Boolean(view?.agent) && view.session === this.session && view.agent === this.#turn?.agent
  }

  // What a turn has been given cannot be taken back, so it is given mail only at its pauses.
  onPause = () =>
    this.#withWake(async () => {
      if (await this.#isTurnInModeOnScreen()) await this.#deliver()
    })

  #tryToWake = () =>
    this.#withWake(async () => {
      let view = await this.screen?.look()
      if (view?.session === "" && !this.#obstacleIn(view)) {
        view = await this.screen.show(await this.#opencode.newSession(view))
      }
      const obstacle = this.#obstacleIn(view)
      if (obstacle) await this.tell("Obstacle", { obstacle })
      else if (view.session && !this.#turn) await this.#deliver(view)
    }, !settings.isOneShot && !this.#turn)

  async #withWake(work, isDue = true) {
    if (!isDue || !this.#wake || this.#isWaking) return
    this.#isWaking = true
    await quietly(work)()
    this.#isWaking = false
  }

  #obstacleIn(view) {
    if (!this.screen) return "it has not loaded inboxd's plugin that sees the mode on its screen"
    if (!view) return "its screen does not answer"
    if (view.obstacle) return view.obstacle
    if (view.session === undefined) return "no conversation is on its screen"
    if (view.session !== this.session) return "another terminal has its conversation open"
    if (!view.agent) return "its screen does not show which mode the mail would run in"
  }

  // With a `view` this starts a turn, and with none it adds to the turn that is running.
  async #deliver(view) {
    const { turns, deliver } = this.#opencode
    const [session, line] = [this.session, this.#wake]
    this.#wake = undefined
    const mail = await this.#textWith(line)
    if (mail === undefined) return view && this.onIdle({ isCutShort: false })
    if (!view) return deliver(session, line, mail)
    turns.set(session, { agent: view.agent, model: view.model, isForMail: true })
    await deliver(session, line, mail, view).catch(() => {
      turns.delete(session)
      return this.onIdle({ isCutShort: true })
    })
  }
}
