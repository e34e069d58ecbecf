// The server's end of the talk with tui.js, which runs in each terminal.
//
// A screen posts `{pid, view, answers}` when its view changes, as a heartbeat, and to answer an
// order. It posts no view when it goes to another folder.
// An order is `{pid, id, show, toast}`.
const PATIENCE_MS = 2000

export class Screen {
  view // the latest
  #send
  #waiting = new Map()
  #onView

  // `onView` is awaited before `look` or `show` returns.
  constructor(pid, send, onView) {
    this.#send = async (order) => send({ pid, ...order })
    this.#onView = onView
  }

  onPost({ view, answers }) {
    this.view = view
    const resolve = this.#waiting.get(answers)
    const followed = this.#onView(view).catch(() => {})
    resolve?.(followed.then(() => view))
  }

  #ask(order) {
    const id = crypto.randomUUID()
    return new Promise((resolve) => {
      this.#waiting.set(id, resolve)
      setTimeout(resolve, PATIENCE_MS).unref()
      this.#send({ id, ...order }).catch(() => resolve())
    }).finally(() => this.#waiting.delete(id))
  }

  // These two return the view, or nothing if the terminal has closed or is suspended.
  look = () => this.#ask({})
  show = (session) => this.#ask({ show: session })
  
  toast = (text) => void this.#send({ toast: text }).catch(() => {})
}
