// What runs in each terminal: `tui` in OpenCode 1, and `setup` in 2. It tells the server what the
// person sees, since that hears nothing of a change of conversation or mode. See screens.js.
import { isOfALaunch, quietly, servesFolder, servesTerminal, until } from "./common.js"
import settings from "./settings.js"

const LOOK_EVERY_MS = 200
const HEARTBEAT_MS = 2000 // so a service that has started again finds us
const RESUMES_WITHIN_MS = 3000 // until then, the home screen may be on its way to a conversation
const SHOWS_WITHIN_MS = 1500
const TOAST_MS = 10000

const childrenOf = (node) => node.getChildren?.() ?? []
const labelsIn = (node) =>
  node.plainText === undefined ? childrenOf(node).flatMap(labelsIn) : [node.plainText]

// Neither version tells a plugin the mode, so we read it where the person does: it is the first
// label in the row under the prompt box. A label that is not the name of one agent tells nothing.
function promptBoxIn(node, agents) {
  if (node.visible === false) return
  const children = childrenOf(node)
  const at = children.findIndex((each) => each.editBuffer)
  const labels = at >= 0 && children[at + 1] ? labelsIn(children[at + 1]) : []
  const named = agents.filter((each) => each.toLowerCase() === labels[0]?.toLowerCase())
  if (named.length === 1 && labels.length > 1) {
    return { agent: named[0], labels, draft: children[at].plainText }
  }
  for (const child of children.toReversed()) {
    const found = promptBoxIn(child, agents)
    if (found) return found
  }
}

// `screen.session()` is the conversation's id, or empty on the home screen, or else undefined.
// A subagent's page belongs to the conversation that started it.
function report(screen) {
  const resumesUntil = Date.now() + RESUMES_WITHIN_MS
  let last

  const post = quietly(async (answers, details) => {
    const session = screen.session()
    last = { session, at: Date.now() }
    await screen.post({ pid: process.pid, view: { session, ...details }, answers })
  })

  const obey = quietly(async ({ pid, id, show, toast }) => {
    if (pid !== process.pid) return
    if (toast) return screen.toast({ message: toast, variant: "info", duration: TOAST_MS })
    if (show && screen.session() === "") {
      await screen.show(show)
      await until(() => screen.session() === show, SHOWS_WITHIN_MS)
    }
    const details = await screen.details()
    if (screen.session() === "" && Date.now() < resumesUntil) details.obstacle = "it is starting"
    await post(id, details)
  })

  post()
  const timer = setInterval(() => {
    if (screen.session() !== last.session || Date.now() > last.at + HEARTBEAT_MS) post()
  }, LOOK_EVERY_MS)
  return { obey, stop: () => clearInterval(timer) }
}

async function tui(api) {
  const channel = new BroadcastChannel(settings.id)
  let reporter

  function modelIn(labels) {
    const provider = api.state.provider.find((each) => labels.includes(each.name))
    const model = Object.values(provider?.models ?? {}).find((each) => labels.includes(each.name))
    const variant = Object.keys(model?.variants ?? {}).find((each) => each === labels.at(-1))
    return model && { providerID: provider.id, modelID: model.id, variant }
  }

  const screen = {
    session() {
      const { name, params } = api.route.current
      if (name !== "session") return name === "home" ? "" : undefined
      let info = api.state.session.get(params.sessionID)
      while (info?.parentID) info = api.state.session.get(info.parentID)
      return info?.id
    },
    async details() {
      const agents = (await api.client.app.agents()).data.map((each) => each.name)
      const box = promptBoxIn(api.renderer.root, agents)
      return { agent: box?.agent, model: box && modelIn(box.labels) }
    },
    show: (sessionID) => api.route.navigate("session", { sessionID }),
    toast: (toast) => api.ui.toast(toast),
    post: (post) => channel.postMessage({ post }),
  }
  // In other folders no order ever comes, and so nothing starts.
  channel.onmessage = ({ data: { order } }) => order && (reporter ??= report(screen)).obey(order)
  channel.postMessage({ hello: true })
  api.lifecycle.onDispose(() => {
    reporter?.stop()
    channel.close()
  })
}

function setup(ctx) {
  if (!servesTerminal()) return
  const { client, data, ui } = ctx
  let joined // the folder to whose plugin we post

  const send = (input) =>
    client.rpc.call({ rpcID: settings.id, method: "post", input, location: { directory: joined } })
  const leave = quietly(async () => joined && send({ pid: process.pid }))

  const screen = {
    session() {
      const { type, sessionID } = ui.router.current()
      if (type !== "session") return type === "home" ? "" : undefined
      return data.session.get(data.session.root(sessionID))?.id
    },
    details() {
      const agents = (data.location.agent.list(ctx.location) ?? []).map((each) => each.id)
      const box = promptBoxIn(ctx.renderer.root, agents)
      const details = { agent: box?.agent, model: ui.model.current() }
      if (screen.session() === "" && box?.draft) {
        details.obstacle = "a new conversation would hide the draft on its home screen"
      } else if (data.session.get(screen.session())?.revert) {
        details.obstacle = "a new turn would make its last /undo final"
      }
      return details
    },
    async show(sessionID) {
      await data.session.sync(sessionID)
      ui.router.navigate({ type: "session", sessionID })
    },
    toast: (toast) => ui.toast.show(toast),
    async post(post) {
      const { directory, project } = ctx.location ?? {}
      if (directory && directory !== joined) {
        leave()
        joined = servesFolder(project?.canonical, directory) ? directory : undefined
      }
      if (joined) await send(post)
    },
  }
  const reporter = report(screen)
  const unsubscribe = data.on(`rpc.${settings.id}.order`, (event) => reporter.obey(event.data))
  const stop = () => {
    reporter.stop()
    unsubscribe()
  }
  // OpenCode unloads us when our files change or go. That is no reason to leave: the host would
  // end, and could not put them back. It does not load a launch's plugin again, so that goes on.
  if (!isOfALaunch) return stop
  globalThis[settings.id]?.()
  globalThis[settings.id] = stop
}

export default { id: settings.id, tui, setup }
